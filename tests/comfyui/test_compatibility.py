import comfy.model_base
import comfy.ops
import comfy.sd
import comfy.supported_models
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from ultrastyle.errors import UltraStyleError
from ultrastyle.miniature.networks import UNET_CONFIG, create_model_patcher, load_vae
from ultrastyle.tests.assertions import list_filenames


@pytest.mark.parametrize(
    ("architecture", "overrides", "label"),
    [
        ("SD15", {}, "SD 1.5"),
        ("SDXLRefiner", {}, "the SDXL refiner"),
        ("SDXL", {"in_channels": 9}, "an inpainting"),
    ],
)
def test_other_architectures_are_rejected_by_name(
    train, load_adapters, sample, architecture, overrides, label
):
    config = getattr(comfy.supported_models, architecture)(UNET_CONFIG | overrides)
    config.unet_config |= {"num_heads": -1, "num_head_channels": 32}
    model = create_model_patcher(config.get_model({}))
    for run in (lambda: train(model=model), lambda: load_adapters(model), lambda: sample(model)):
        with pytest.raises(UltraStyleError, match=f"model is {label}.*expected SDXL"):
            run()


def test_flux_and_gguf_are_rejected_by_name(model, train):
    flux, gguf = model.clone(), model.clone()
    for patcher, model_class in ((flux, comfy.model_base.Flux), (gguf, comfy.model_base.SDXL)):
        # The constructor is skipped, because validation reads no weights.
        patcher.model = model_class.__new__(model_class)
        vars(patcher.model).update(vars(model.model), model_config=comfy.supported_models.Flux({}))
    gguf.model.model_config = type(model.model.model_config)({"in_channels": 4})
    gguf.model.model_config.custom_operations = comfy.ops.manual_cast
    for patcher, label in ((flux, "Flux"), (gguf, "GGUF")):
        with pytest.raises(UltraStyleError, match=label):
            train(model=patcher)


def test_the_sd15_vae_is_rejected_before_training(lora_directory, train):
    path = hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    vae = comfy.sd.VAE(load_file(path))
    for _ in range(2):
        with pytest.raises(UltraStyleError, match=r"vae .*SD 1\.5.*Connect the checkpoint's VAE"):
            train(vae=vae)
    assert list_filenames(lora_directory) == []


def test_a_modified_sdxl_vae_is_accepted_and_probed_once(lora_directory, train):
    """Every encoder weight changes by about 20%, as a substitute for a fine-tune."""
    vae, generator = load_vae(), torch.Generator().manual_seed(0)
    encoder, passes = vae.first_stage_model.encoder, []
    for weight in encoder.state_dict().values():
        weight.mul_(1 + 0.2 * torch.randn(weight.shape, generator=generator).to(weight))
    inputs = {"vae": vae, "content_image": None, "overrides": {"sse_steps": 1, "resolution": 64}}
    assert "Trained" in train(**inputs).report
    encoder.register_forward_hook(lambda *_: passes.append(None))
    assert "Reused" in train(**inputs).report
    assert passes == []


@pytest.mark.parametrize(
    ("node_id", "inputs", "name"),
    [
        ("TorchCompileModel", {"backend": "inductor"}, "TorchCompileModel"),
        ("EasyCache", {}, "EasyCache"),
        ("ContextWindowsManual", {"context_schedule": "standard_static"}, "Context Windows"),
    ],
)
def test_patches_that_would_drop_an_adapter_are_rejected(
    run_node, sample, load_adapters, node_id, inputs, name
):
    with pytest.raises(UltraStyleError, match=name):
        sample(run_node(node_id, model=load_adapters(), **inputs))
