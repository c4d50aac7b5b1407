"""Merged weight copies, against forward hooks."""

import comfy.model_management
import comfy.supported_models
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from ultrastyle.comfyui.sampling import lora_switch
from ultrastyle.config import PRESETS, SSE, build_adapter_config
from ultrastyle.evaluation.benchmarks.random_sdxl import SDXL_CONFIG
from ultrastyle.miniature.networks import create_model_patcher, load_model
from ultrastyle.tests.assertions import assert_latents_close
from ultrastyle.training.lora import get_target_modules


@pytest.fixture
def merged_modules(monkeypatch):
    modules, merge_lora = [], lora_switch.merge_lora

    def record_merge(module, *matrices):
        modules.append(module)
        return merge_lora(module, *matrices)

    monkeypatch.setattr(lora_switch, "merge_lora", record_merge)
    return modules


def count_linear_layers(adapter):
    return sum(lora.down.ndim == 2 for lora in adapter.layers.values())


@pytest.mark.parametrize("variant", ["plain", "fp8", "upstream LoRA"])
def test_without_spare_memory_no_weight_is_copied_and_the_result_is_equal(
    run_node, model, sample, load_adapters, trainer_outputs, merged_modules, monkeypatch, variant
):
    if variant == "fp8":
        model = load_model(torch.float8_e4m3fn, torch.float32)
    elif variant == "upstream LoRA":
        name = f"ultrastyle/{trainer_outputs.spa.name}"
        model = run_node("LoraLoaderModelOnly", model=model, lora_name=name)
    expected = sample(load_adapters(model))
    assert len(merged_modules) == sum(map(count_linear_layers, trainer_outputs[:2]))
    merged_modules.clear()
    monkeypatch.setattr(lora_switch, "get_spare_bytes", lambda *_: 0)
    assert_latents_close(sample(load_adapters(model)), expected)
    assert not merged_modules


def test_an_adapter_that_does_not_fit_uses_hooks_beside_a_merged_one(
    sample, load_adapters, trainer_outputs, merged_modules, monkeypatch
):
    expected, spare_bytes = sample(load_adapters()), iter([2**40, 0])
    merged_modules.clear()
    monkeypatch.setattr(lora_switch, "get_spare_bytes", lambda *_: next(spare_bytes))
    assert_latents_close(sample(load_adapters()), expected)
    assert len(merged_modules) == count_linear_layers(trainer_outputs.spa)


@pytest.mark.parametrize(("free_gib", "is_merged"), [(8, False), (12, True)])
def test_sdxl_is_merged_on_12_gb_and_not_on_8(monkeypatch, free_gib, is_merged):
    config = comfy.supported_models.SDXL(SDXL_CONFIG)
    config.set_inference_dtype(torch.float16, None)
    patcher = create_model_patcher(config.get_model({}, device=torch.device("meta")))
    monkeypatch.setattr(
        comfy.model_management, "get_free_memory", lambda _: (free_gib - 0.5) * 2**30
    )
    # A GPU's attention, for ComfyUI's estimate of the activations.
    monkeypatch.setattr(comfy.model_management, "pytorch_attention_flash_attention", lambda: True)
    adapter_config = build_adapter_config(SSE, PRESETS["standard"], 0)
    modules = [*get_target_modules(patcher.model.diffusion_model, adapter_config).values()]
    switch = lora_switch.LoraSwitch(patcher, latent_shape=(1, 4, 128, 128))
    assert (
        len(switch.select_merged_modules(modules, patcher.model, patcher.load_device))
        == 320 * is_merged
    )


def test_layers_are_patched_once_per_run_and_restored(model, sample, load_adapters):
    def list_patches():
        modules = model.model.modules()
        return [(vars(item).get("forward"), *item._forward_hooks.values()) for item in modules]

    def record_patches(executor, *args, **kwargs):
        records.append(list_patches())
        return executor(*args, **kwargs)

    expected, records, patched = list_patches(), [], load_adapters()
    patched.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, __name__, record_patches)
    sample(patched, blend="paper")
    assert records[1:] == [records[1]] * 7
    assert list_patches() == expected != records[1]


def test_a_hook_lora_on_the_prompts_applies_beside_the_style(
    run_node, sample, style_model, sampler_inputs, trainer_outputs, merged_modules
):
    name = f"ultrastyle/{trainer_outputs.spa.name}"
    hooks = run_node("CreateHookLoraModelOnly", lora_name=name)
    prompts = {
        key: run_node("ConditioningSetProperties", cond_NEW=sampler_inputs[key], hooks=hooks)
        for key in ("positive", "negative")
    }
    actual = sample(style_model, blend="paper", **prompts)
    assert not merged_modules
    merged = run_node("LoraLoaderModelOnly", model=style_model, lora_name=name)
    assert_latents_close(actual, sample(merged, blend="paper"))
