"""A LoRA in any tool's key format equals its kohya form in the built-in loader."""

import json

import pytest
import torch
from safetensors.torch import save_file
from ultrastyle.errors import UltraStyleError

CONTENT_BLOCK, STYLE_BLOCK = "up_blocks.0.attentions.0", "up_blocks.0.attentions.1"
PROJECTIONS = ("attn1.to_q", "attn1.to_v", "attn1.to_out.0")
KEY_FORMATS = {
    "kohya": lambda module, matrix: f"lora_unet_{module.replace('.', '_')}.lora_{matrix}.weight",
    "diffusers": lambda module, matrix: f"unet.{module}.lora_{'AB'[matrix == 'up']}.weight",
    "old diffusers": lambda module, matrix: "{}.processor.{}_lora.{}.weight".format(
        *module.removesuffix(".0").rsplit(".", 1), matrix
    ),
    "peft": lambda module, matrix: f"base_model.model.{module}.lora_{'AB'[matrix == 'up']}.weight",
    "B-LoRA": lambda module, matrix: f"unet.unet.{module}.lora.{matrix}.weight",
    "ConsisLoRA": lambda module, matrix: f"unet.{module}.lora.{matrix}.weight",
}


def create_state_dict(key_format, *blocks):
    state_dict = {}
    for block in blocks:
        generator = torch.Generator().manual_seed(int(block[-1]))
        for projection in PROJECTIONS:
            for matrix, shape in (("down", (4, 128)), ("up", (128, 4))):
                key = KEY_FORMATS[key_format](f"{block}.transformer_blocks.0.{projection}", matrix)
                state_dict[key] = 0.2 * torch.randn(shape, generator=generator)
    return state_dict


@pytest.fixture
def assert_equals_kohya(run_node, model, clip, lora_directory, sample):
    def compare_samples(state_dict, role="SSE", block=STYLE_BLOCK, strength=1.0, header=None):
        save_file(state_dict, lora_directory / "other.safetensors", header)
        save_file(create_state_dict("kohya", block), lora_directory / "kohya.safetensors")
        inputs = {"lora_name": "kohya.safetensors", "strength_model": strength}
        models = (
            model,
            run_node("LoraLoaderModelOnly", model=model, **inputs),
            run_node(
                f"UltraStyleLoad{role}", model=model, clip=clip, lora_name="other.safetensors"
            ),
        )
        control, expected, actual = (sample(item, "KSampler", steps=1) for item in models)
        assert (actual - expected).norm() < (control - expected).norm() / 50

    return compare_samples


@pytest.mark.parametrize("key_format", KEY_FORMATS)
@pytest.mark.parametrize("role", ["SPA", "SSE"])
def test_every_key_format_loads_in_either_loader(assert_equals_kohya, key_format, role):
    assert_equals_kohya(create_state_dict(key_format, STYLE_BLOCK), role)


@pytest.mark.parametrize(("role", "block"), [("SPA", CONTENT_BLOCK), ("SSE", STYLE_BLOCK)])
def test_each_loader_selects_its_block_of_a_b_lora(assert_equals_kohya, role, block):
    assert_equals_kohya(create_state_dict("B-LoRA", CONTENT_BLOCK, STYLE_BLOCK), role, block)


def test_alpha_is_read_from_the_header_or_the_peft_config(assert_equals_kohya, lora_directory):
    header = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 8, "unet.r": 4})}
    assert_equals_kohya(create_state_dict("diffusers", STYLE_BLOCK), strength=2, header=header)
    config = {"lora_alpha": 9, "use_rslora": True, "alpha_pattern": dict.fromkeys(PROJECTIONS, 1)}
    (lora_directory / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_equals_kohya(create_state_dict("peft", STYLE_BLOCK), strength=0.5)
    assert_equals_kohya(create_state_dict("diffusers", STYLE_BLOCK), strength=1)


@pytest.mark.parametrize("text", ["", "[]", '{"lora_alpha": NaN}', '{"lora_alpha": null}'])
def test_an_invalid_alpha_is_rejected(assert_equals_kohya, lora_directory, text):
    (lora_directory / "adapter_config.json").write_text(text)
    with pytest.raises(UltraStyleError, match=r"alpha of other.*adapter_config"):
        assert_equals_kohya(create_state_dict("peft", STYLE_BLOCK))


def test_text_encoder_layers_are_skipped(assert_equals_kohya):
    key = "lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight"
    assert_equals_kohya(create_state_dict("kohya", STYLE_BLOCK) | {key: torch.ones(4, 16)})


@pytest.mark.parametrize("key", ["bundle_emb.ink.clip_l", "clip_g", "emb_params"])
def test_a_bundled_embedding_is_skipped(assert_equals_kohya, key):
    assert_equals_kohya(create_state_dict("kohya", STYLE_BLOCK) | {key: torch.ones(1, 16)})


@pytest.mark.parametrize(
    ("config", "strength"),
    [
        ({"r": 64}, 1),
        ({"r": 4, "target_modules": ["to_q", "to_k"]}, 1),
        ({"r": 4, "target_modules": ["to_q", "to_v", "to_out.0"]}, 2),
        ({"r": 64, "rank_pattern": dict.fromkeys(PROJECTIONS, 4)}, 2),
    ],
)
def test_a_peft_config_applies_only_if_it_describes_the_file(
    assert_equals_kohya, lora_directory, config, strength
):
    (lora_directory / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 8}))
    assert_equals_kohya(create_state_dict("peft", STYLE_BLOCK), strength=strength)


def test_the_config_of_a_neighboring_adapter_model_is_ignored(assert_equals_kohya, lora_directory):
    (lora_directory / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    save_file(
        create_state_dict("peft", CONTENT_BLOCK), lora_directory / "adapter_model.safetensors"
    )
    assert_equals_kohya(create_state_dict("peft", STYLE_BLOCK))
