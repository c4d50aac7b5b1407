import pytest
from ultrastyle.evaluation.comparisons import (
    compute_comparisons,
    interpolate_paper_distance,
    subtract_controls,
)
from ultrastyle.evaluation.methods import DEFAULT, STYLE_IMAGE, SWEEPS


def get_values(pairs, title, metric):
    [values] = (row.values for row in compute_comparisons(pairs) if row[:2] == (title, metric))
    return values


def create_sweep(name, distance_offset=0.0, content_scale=1.0):
    return {
        label: {
            "layout": value,
            "DINO content": content_scale * value,
            "style distance": value**2 + distance_offset,
        }
        for value, label in SWEEPS[name].labels.items()
    }


def test_the_paper_distance_is_interpolated_between_adjacent_lambdas():
    distance = interpolate_paper_distance(0.55, create_sweep("paper blend"))
    assert distance == pytest.approx((0.5**2 + 0.6**2) / 2)


def test_a_difference_has_one_value_per_pair():
    pairs = [
        {DEFAULT: {"layout": 0.8}, "with SPA": {"layout": 0.5}},
        {DEFAULT: {"layout": 0.2}, "with SPA": {"layout": 0.3}},
    ]
    [(title, metric, values)] = compute_comparisons(pairs)
    assert (title, metric) == (f"{DEFAULT} minus with SPA", "layout")
    assert values == pytest.approx([0.3, -0.1])


def test_sweeps_are_compared_at_the_content_score_of_style_id_if_they_span_it():
    sweeps = create_sweep("SSE") | create_sweep("instant", distance_offset=0.1, content_scale=0.5)
    pairs = [
        sweeps | {"StyleID": {"DINO content": content, "style distance": 1.0}}
        for content in (0.375, 0.75, -0.1)
    ]

    def get_matched_values(title):
        return get_values(pairs, f"{title}, at StyleID's DINO content", "style distance")

    trained, instant = (0.25**2 + 0.5**2) / 2, 0.75**2 + 0.1
    assert get_matched_values("SSE minus StyleID") == pytest.approx([trained - 1, 0.75**2 - 1])
    assert get_matched_values("instant minus StyleID") == pytest.approx([instant - 1])
    assert get_matched_values("SSE minus instant") == pytest.approx([trained - instant])


def test_without_dino_nothing_is_compared_with_style_id():
    scores = {"layout": 0.5, "style distance": 0.5}
    pair = dict.fromkeys(["StyleID", *SWEEPS["SSE"].labels.values()], scores)
    assert list(compute_comparisons([pair])) == []


def test_chroma_is_reported_for_black_and_white_styles_only():
    pairs = [
        {STYLE_IMAGE: {"chroma": style_chroma}, DEFAULT: {"chroma": chroma}}
        for style_chroma, chroma in ((0.0, 2.0), (5.0, 20.0), (0.4, 4.0))
    ]
    assert get_values(pairs, f"{DEFAULT}, black-and-white styles", "chroma") == [2, 4]


def test_each_ablation_is_compared_with_its_control():
    coupled = "paper blend, coupled, cosine α"
    layouts = {
        DEFAULT: 1,
        "no noise offset": 2,
        "SPA, no warp": 4,
        "paper blend, uncoupled": 8,
        coupled: 16,
        "paper blend, joint training": 32,
        "paper blend, coupled, static α": 64,
        "coupled, averaged weights": 128,
    }
    differences = subtract_controls({label: {"layout": value} for label, value in layouts.items()})
    assert {title: scores["layout"] for title, scores in differences.items()} == {
        f"no noise offset minus {DEFAULT}": 1,
        f"{coupled} minus paper blend, uncoupled": 8,
        f"paper blend, joint training minus {coupled}": 16,
        f"paper blend, coupled, static α minus {coupled}": 48,
        f"coupled, averaged weights minus {coupled}": 112,
    }
