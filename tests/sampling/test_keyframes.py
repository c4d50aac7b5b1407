import pytest
from ultrastyle.errors import UltraStyleError
from ultrastyle.sampling.keyframes import (
    EASINGS,
    Keyframe,
    interpolate_keyframes,
    parse_keyframes,
    parse_lambda_values,
)
from ultrastyle.tests.fuzzing import collect_accepted, mutate_text


@pytest.mark.parametrize(
    "text",
    [
        "0: 1, 12: 0.5",
        "0:1,12:0.5",
        "0:(1), 12:(.5)",
        " 0 : 1 ;\r\n\r\n12: 0.50,",
        '"0": "1",\n"12": "0.5"',
        "“0”: “1”, “12”: “0.5”",
        "0: 1; 12: 0,5",
        "0: 1,0, 12: 0,5",
        "0:1,0,12:0,5",
        "0:(1,0),12:(0,5)",
        "0：1，12：0.5",
        "０：（１）；\u3000１２：０．５",
        "0：1、12：0。5",
        "٠: ١، ١٢: ٠٫٥",
        "०: १, १२: ०.५",
        "0\u00a0: 1\u202f; 12\u00a0: 0,5",
        "\ufeff0: 1\r12: \u200e0.5\u200b",
    ],
)
def test_syntax_variants_are_equivalent(run_node, text):
    [layer] = run_node("UltraStyleLambdaFrames", keyframes=text)
    assert layer.keyframes == [Keyframe(0, 1), Keyframe(12, 0.5)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0:0,5:1", [(0, 0, False), (5, 1, False)]),
        ("0:0,5%:1", [(0, 0, False), (5, 1, True)]),
        ("0: 0,5", [(0, 0.5, False)]),
        ("0: 1, 12,5 %: 0,25", [(0, 1, False), (12.5, 0.25, True)]),
        ("33.333％：1", [(33.333, 1, True)]),
    ],
)
def test_a_comma_is_decimal_unless_a_keyframe_follows(text, expected):
    assert parse_keyframes(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0: 0, 5", 'Entry 2 of keyframes, "5"'),
        ("0: 1.5", "from 0 to 1"),
        ("0: 1,5", 'Entry 1 of keyframes, "0: 1,5"'),
        ("-1: 0", "Entry 1"),
        ("1²: 0", "Entry 1"),
        ("", "has 0"),
        ("3: 0, 3: 1", "2 entries for frame 3"),
        ("0:0,5,12%:1", '"0,5,12%" in keyframes is ambiguous'),
        ("1,200: 1", '"1,200" in keyframes is ambiguous'),
        ("0: 0, 1.200: 1", '"1.200" in keyframes is ambiguous'),
    ],
)
def test_invalid_keyframes_are_rejected(text, message):
    with pytest.raises(UltraStyleError, match=message):
        parse_keyframes(text)


@pytest.mark.parametrize(
    "text",
    [
        "0, 0.1, 1",
        "0,0.1,1",
        "0; 0,1; 1",
        "0;0,1;1",
        "0, 0,1, 1",
        "0,0; 0,10; 1,0",
        "0 0,1 1",
        "0\t0,1\t1",
        "\ufeff0\r\n0,1\r\n1\r\n",
        "0\u00a0; 0,1\u00a0; 1",
        "０，０．１，１",
        "0、0.1、1",
        "۰؛ ۰٫۱؛ ۱",
    ],
)
def test_lambda_list_variants_are_equivalent(text):
    assert parse_lambda_values(text) == [0, 0.1, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0,5", [0.5]), ("0, 1", [0, 1]), ("0，1", [0, 1]), ("0.25; 0,5", [0.25, 0.5])],
)
def test_a_comma_with_one_valid_reading_is_accepted(text, expected):
    assert parse_lambda_values(text) == expected


@pytest.mark.parametrize("text", ["0,1", "1,0\n", "0,0,1", "0,25,0,5", "0,1; 0.5"])
def test_an_ambiguous_comma_in_a_lambda_list_is_rejected(text):
    with pytest.raises(UltraStyleError, match=r'"[\d,]+" in lambda_values is ambiguous'):
        parse_lambda_values(text)


def test_the_sweep_samples_a_lambda_with_a_decimal_comma(
    run_node, standard_nodes, sample, style_model, sampler_inputs
):
    inputs = {"model": style_model, "vae": standard_nodes.vae, **sampler_inputs, "steps": 1}
    _, images = run_node("UltraStyleSweep", lambda_values="0; 0,1; 1", **inputs)
    latent = sample(style_model, lambda_value=0.1, steps=1)
    assert len(images) == 3
    assert images[1:2].equal(standard_nodes.decode_latent({"samples": latent}))


def test_every_accepted_keyframe_mutation_interpolates_within_the_unit_interval():
    curves = collect_accepted(parse_keyframes, mutate_text(0, '0: 1, "12": (0.5); 100%: 0', 3000))
    assert len(curves) > 100
    for keyframes in map(sorted, curves):
        assert all(0 <= interpolate_keyframes(keyframes, 7, easing) <= 1 for easing in EASINGS)


def test_every_accepted_lambda_mutation_is_within_the_unit_interval():
    lists = collect_accepted(parse_lambda_values, mutate_text(1, "0, 0.25; .5\n1.0, 0.75", 3000))
    assert len(lists) > 100
    assert all(0 <= value <= 1 for values in lists for value in values)
