import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from ultrastyle.cli.demo import DEMO_CONTENT, DEMO_MASK, DEMO_STYLE
from ultrastyle.cli.evaluate import select_methods
from ultrastyle.comfyui.headless.executor import run_node
from ultrastyle.comfyui.headless.workflows import StandardNodes
from ultrastyle.comfyui.headless.workspace import PACK_DIRECTORY
from ultrastyle.errors import UltraStyleError
from ultrastyle.evaluation import scoring
from ultrastyle.evaluation.methods import METHOD_GROUPS, PAPER_UNCOUPLED
from ultrastyle.metrics.perceptual import METRICS, PerceptualMetric
from ultrastyle.tests.image_files import QUADRANTS, create_halves, fill_halves, write_animation

FAST_OPTIONS = ["--resolution=64", "--spa-steps=2", "--sse-steps=2", "--steps=2", "--rank=2"]
STEM = "a & b's 絵"
IGNORE_DATA = shutil.ignore_patterns("pictures", "__pycache__")


@pytest.fixture
def evaluate(call_command, monkeypatch, miniature):
    """Runs on the session's miniature, and without the perceptual metrics' large models."""
    nodes = StandardNodes(run_node, *miniature[:3])
    monkeypatch.setattr(StandardNodes, "load_checkpoint", lambda *_: nodes)
    monkeypatch.setattr("ultrastyle.metrics.perceptual.METRICS", {})
    paths = {"content": DEMO_CONTENT, "style": DEMO_STYLE, "masks": DEMO_MASK}
    for directory, path in paths.items():
        Path(directory).mkdir()
        with Image.open(path) as image:
            image.resize((128, 128)).save(f"{directory}/{STEM}{path.suffix.upper()}")
        Path(directory, "._hidden.jpg").touch()
    options = [*(f"--{name}={name}" for name in paths), "--out=report", *FAST_OPTIONS]
    return lambda *arguments: call_command("evaluate", *options, *arguments)


def get_reported_path(label):
    page = Path("report/sheet.html").read_text("utf-8")
    return Path("report", re.search(f'src="([^"]+)" alt="[^"]+: {re.escape(label)}"', page)[1])


def read_reported_pixels(label):
    with Image.open(get_reported_path(label)) as image:
        return np.array(image, int)


def test_every_method_is_reported_and_a_second_run_generates_only_missing_images(evaluate):
    first = evaluate()
    assert first.error is None
    assert "the miniature, not SDXL" in first.stdout.splitlines()[-1]
    table, page, scores = (
        Path("report", name).read_text("utf-8")
        for name in ("table.md", "sheet.html", "scores.json")
    )
    labels = {label for group in METHOD_GROUPS.values() for label in group}
    assert all(f"| {label} | 1 |" in table for label in labels)
    assert "the miniature, not SDXL" in table
    assert STEM not in page
    assert "a &amp; b&#x27;s 絵" in page
    [pair] = json.loads(scores).values()
    assert pair["whole"].keys() == pair["in mask"].keys() == labels
    assert pair["whole"]["photo"]["layout"] == pytest.approx(1, abs=0.01)
    contents = {path: path.read_bytes() for path in Path("report/pictures").iterdir()}
    # At λ 1 the style has no effect, and the uncoupled row is the paper blend's λ 0.5.
    distinct = [label for label in labels - {PAPER_UNCOUPLED} if not label.endswith(", λ 1")]
    assert len({contents[get_reported_path(label)] for label in distinct}) > len(distinct) - 6

    get_reported_path("with SPA").unlink()
    second = evaluate("--only", "with SPA", "StyleID")
    assert [line.strip() for line in second.stdout.splitlines() if line.strip() in labels] == [
        "with SPA"
    ]
    assert {path: path.read_bytes() for path in contents} == contents


def test_a_source_change_regenerates_the_images(evaluate, monkeypatch, tmp_path):
    def evaluate_revision(name, level):
        """Runs as if the pack were installed from a source in which cross-fade gives `level`."""
        directory = tmp_path / name
        for package in ("evaluation", "sampling"):
            shutil.copytree(PACK_DIRECTORY / package, directory / package, ignore=IGNORE_DATA)
        (directory / "sampling/blend.py").write_text(f"LEVEL = {level}")
        monkeypatch.setattr("ultrastyle.evaluation.runner.PACK_DIRECTORY", directory)
        image = torch.full((1, 64, 64, 3), level / 255)
        monkeypatch.setitem(METHOD_GROUPS["known"], "cross-fade", lambda _: image)
        stdout = evaluate("--only", "cross-fade").stdout
        assert (read_reported_pixels("cross-fade") == level).all()
        return "cross-fade" in stdout

    assert evaluate_revision("original", 80)
    assert not evaluate_revision("moved", 80)
    assert evaluate_revision("edited", 160)


def test_scores_are_reused_until_their_image_mask_or_code_changes(evaluate, monkeypatch):
    scored_counts, compute_scores = [], scoring.compute_scores

    def count_scores(case, paths, *arguments):
        scored_counts.append(len(paths))
        return compute_scores(case, paths, *arguments)

    def count_scored_images():
        scored_counts.clear()
        assert evaluate("--only", "cross-fade").error is None
        return sum(scored_counts)

    monkeypatch.setattr(scoring, "compute_scores", count_scores)
    assert count_scored_images() == 6
    scores = Path("report/scores.json").read_bytes()
    assert count_scored_images() == 0
    assert Path("report/scores.json").read_bytes() == scores
    shutil.copy(get_reported_path("photo"), get_reported_path("cross-fade"))
    assert count_scored_images() == 2
    Image.new("L", (128, 128), 255).save(next(Path("masks").glob("a*")))
    assert count_scored_images() == 3
    monkeypatch.setattr(scoring, "hash_metric_source", lambda _: "edited")
    assert count_scored_images() == 6


def test_shards_split_the_pairs_and_leave_the_report_to_a_last_run(evaluate):
    for name in ("b", "c"):
        Image.effect_noise((64, 64), 50).save(f"style/{name}.png")
    for shard, expected in {"1/2": ["1", "3"], "2/2": ["2"]}.items():
        stdout = evaluate("--only", "cross-fade", "--shard", shard).stdout
        assert re.findall(r"Pair (\d) of 3", stdout) == expected
    assert not Path("report/table.md").exists()
    cached_paths = set(Path("report").glob("*/*"))
    assert evaluate("--only", "cross-fade").error is None
    assert set(Path("report").glob("*/*")) == cached_paths
    assert "| cross-fade | 3 |" in Path("report/table.md").read_text("utf-8")


def test_coupled_gives_the_image_of_the_coupled_ablation(evaluate, lora_directory):
    assert evaluate("--coupled", "--only", "with SPA", "coupled, cosine α").error is None
    assert len(list(lora_directory.rglob("*.safetensors"))) == 2
    difference = read_reported_pixels("with SPA") - read_reported_pixels("coupled, cosine α")
    assert np.abs(difference).max() <= 1


def test_images_and_masks_are_decoded_as_in_stylize(evaluate, tmp_path):
    for name in ("content", "style", "masks"):
        shutil.rmtree(name)
        Path(name).mkdir()
    create_halves(QUADRANTS, (0, 0, 0)).save("content/a.png", transparency=(0, 0, 0))
    write_animation(tmp_path / "style/a.gif")
    create_halves((0, 0, 0, 255), (255, 255, 255, 0)).save("masks/a.png")
    assert evaluate("--only", "cross-fade").error is None
    assert (read_reported_pixels("photo") == fill_halves(QUADRANTS, (255, 255, 255))).all()
    assert (read_reported_pixels("painting") == QUADRANTS).all()
    scores = Path("report/scores.json").read_text("utf-8")
    create_halves(255, 0).save("masks/a.png")
    assert evaluate("--only", "cross-fade").error is None
    assert Path("report/scores.json").read_text("utf-8") == scores


def test_a_perceptual_metric_is_reported_or_named_as_unavailable(evaluate, monkeypatch):
    metrics = {"DINO": METRICS["DINO"], "CLIP": PerceptualMetric(lambda: __import__("missing"))}
    monkeypatch.setattr("ultrastyle.metrics.perceptual.METRICS", metrics)
    assert evaluate("--only", "photo").error is None
    [pair] = json.loads(Path("report/scores.json").read_text("utf-8")).values()
    assert pair["whole"]["photo"]["DINO content"] > pair["whole"]["painting"]["DINO content"]
    table = Path("report/table.md").read_text("utf-8")
    assert "| DINO content ↑ |" in table
    assert "CLIP is unavailable" in table


def test_two_masks_for_one_image_are_rejected(evaluate):
    create_halves(255, 0).save(f"masks/{STEM}.bmp")
    assert "are masks for the same image" in evaluate("--only", "photo").error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--style=."], "contains no images"),
        (["--style=missing"], "missing is not a directory"),
        (["--shard=0/2"], "0/2 is not I/N"),
        (["--shard=3/2"], "3/2 is not I/N"),
        (["--shard=2"], "2 is not I/N"),
        (["--masks", DEMO_MASK.parent], "matches no content image"),
    ],
)
def test_invalid_input_is_reported(evaluate, arguments, message):
    assert message in evaluate(*arguments).error


def test_an_unknown_method_is_rejected_with_the_choices():
    with pytest.raises(UltraStyleError, match=r'"BLoRA" is no group or method.*"B-LoRA"'):
        select_methods(METHOD_GROUPS, ["BLoRA"])
