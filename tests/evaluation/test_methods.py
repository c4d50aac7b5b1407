import pytest
import torch
from ultrastyle.config import SSE, TrainingConfig
from ultrastyle.evaluation.ablations import zero_adapter
from ultrastyle.evaluation.case import EvaluationCase
from ultrastyle.evaluation.methods import EMPTY_LATENT, METHOD_GROUPS, SWEEPS
from ultrastyle.ops.image import get_image_size, resize_images

RELEASED_LABELS = {
    "known": "photo; painting; cross-fade; recoloured photo",
    "ours": "λ 0; λ 0.25; λ 0.5 (default); λ 0.75; λ 1; colour 0; with SPA; 1.5 times the size; "
    "masked",
    "paper": "paper blend, λ 0.25; paper blend, λ 0.5; paper blend, λ 0.6; paper blend, λ 0.75; "
    "paper blend, λ 1",
    "baselines": "B-LoRA; ConsisLoRA; StyleID; StyleAligned; stacked LoRAs; img2img, denoise 0.4; "
    "img2img, denoise 0.6",
    "ablations": "no histogram loss; no patch diversity; no curriculum; subject block trained; "
    "SPA, no occlusion; SPA, no aspect variation; SPA, no warp; SPA, no noise loss; "
    "coupled, cosine α; coupled, static α; joint training; averaged weights; "
    "paper preset and blend",
}


@pytest.fixture
def create_case(standard_nodes, images):
    def create_sized_case(size):
        config = TrainingConfig(resolution=128, spa_steps=2, sse_steps=2, rank=2)
        content_image = resize_images(images["content_image"], size)
        sampler_inputs = {"steps": 2, "cfg": 1.0, "seed": 0, "scheduler": "normal"}
        return EvaluationCase(
            standard_nodes, config, sampler_inputs, content_image, images["style_image"]
        )

    return create_sized_case


@pytest.mark.parametrize("group", RELEASED_LABELS)
def test_released_labels_stay_in_their_groups(group):
    assert METHOD_GROUPS[group].keys() >= set(RELEASED_LABELS[group].split("; "))


def test_only_sweeps_with_the_trained_style_adapter_share_lambda_0():
    assert {name: sweep.labels[0] for name, sweep in SWEEPS.items()} == {
        "SSE": "λ 0",
        "with SPA": "λ 0",
        "paper blend": "λ 0",
        "instant": "instant, λ 0",
        "zeroed adapter": "zeroed adapter, λ 0",
    }


def test_a_zeroed_adapter_keeps_its_palette_and_trigger(trainer_outputs):
    adapter = trainer_outputs.sse
    zeroed = zero_adapter(adapter)
    assert zeroed.palette is adapter.palette
    assert zeroed.metadata.trigger == SSE.trigger
    assert zeroed.layers.keys() == adapter.layers.keys()
    assert not any(lora.up.any() for lora in zeroed.layers.values())
    assert any(lora.up.any() for lora in adapter.layers.values())


def test_the_zeroed_control_at_lambda_0_is_the_base_model_with_the_trigger(
    create_case, lora_directory
):
    case = create_case((128, 128))
    expected = case.sample_merged(case.get_adapters()[SSE], strength=0)
    actual = METHOD_GROUPS["sweeps"]["zeroed adapter, λ 0"](case)
    torch.testing.assert_close(actual, expected, atol=1 / 255, rtol=0)


@pytest.mark.parametrize(("size", "expected"), [((128, 128), (96, 128)), ((96, 128), (128, 128))])
def test_the_empty_latent_has_another_aspect_ratio(create_case, lora_directory, size, expected):
    assert get_image_size(METHOD_GROUPS["ours"][EMPTY_LATENT](create_case(size))) == expected
