"""One real ComfyUI per test process, in a temporary workspace."""

import atexit
import gc
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from ultrastyle.cli.demo import DEMO_CONTENT, DEMO_STYLE
from ultrastyle.comfyui.headless import executor as headless
from ultrastyle.comfyui.headless.workflows import StandardNodes
from ultrastyle.comfyui.headless.workspace import import_workspace
from ultrastyle.config import SPA, SSE
from ultrastyle.dependencies import require_package
from ultrastyle.miniature.preset import MINIATURE_PRESET
from ultrastyle.ops.image import pil_to_tensor

WORKSPACE = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, WORKSPACE)
# Before collection, because the test modules import ComfyUI.
import_workspace(WORKSPACE)
pytest.register_assert_rewrite("ultrastyle.tests.assertions")
pytest_plugins = ["ultrastyle.tests.servers"]

FAST_CONFIG = replace(
    MINIATURE_PRESET, resolution=96, spa_steps=6, sse_steps=6, rank=4, spa_aspect=0.0, spa_warp=0.0
)


@pytest.fixture(autouse=True)
def clear_pass_history():
    """Otherwise a sampler could recognize its latent in an earlier test's result."""
    from ultrastyle.comfyui.sampling.history import HISTORY

    HISTORY.passes.clear()


@pytest.fixture(scope="session")
def executor():
    executor = headless.Executor()
    require_package("peft")
    # The trainer runs the garbage collector, which would traverse every imported module each time.
    gc.freeze()
    yield executor
    gc.unfreeze()


@pytest.fixture(scope="session")
def run_node(executor):
    return headless.run_node


@pytest.fixture(scope="session")
def miniature(run_node):
    """The outputs of Load Miniature. The VAE encodes each distinct image once."""
    outputs = run_node("UltraStyleLoadMiniature")
    encode_uncached, latents = outputs[2].encode, {}

    def encode_cached(pixels):
        key = pixels.shape, pixels.cpu().numpy().tobytes()
        if key not in latents:
            latents[key] = encode_uncached(pixels)
        return latents[key].clone()

    outputs[2].encode = encode_cached
    return outputs


@pytest.fixture(scope="session")
def standard_nodes(run_node, miniature):
    return StandardNodes(run_node, *miniature[:3])


@pytest.fixture(scope="session")
def model(standard_nodes):
    return standard_nodes.model


@pytest.fixture(scope="session")
def clip(standard_nodes):
    return standard_nodes.clip


@pytest.fixture(scope="session")
def encode_prompt(standard_nodes):
    return standard_nodes.encode_prompt


@pytest.fixture(scope="session")
def images():
    """Decoded by Pillow, because ComfyUI versions decode a JPEG to different values."""
    paths = {"content_image": DEMO_CONTENT, "style_image": DEMO_STYLE}
    return {name: pil_to_tensor(Image.open(path)) for name, path in paths.items()}


@pytest.fixture(scope="session")
def train(standard_nodes, images):
    """Runs the trainer for a few steps. `overrides` apply to its options."""

    def run_trainer(overrides=None, **inputs):
        config = replace(FAST_CONFIG, **overrides or {})
        return standard_nodes.run_trainer(config, **images | inputs)

    return run_trainer


@pytest.fixture(scope="session")
def trainer_outputs(train):
    """Its adapters are in the workspace's LoRA directory."""
    return train()


@pytest.fixture
def lora_directory(executor, tmp_path, monkeypatch):
    """An empty directory that replaces the workspace's LoRA directory."""
    import folder_paths

    directory = tmp_path / "loras"
    directory.mkdir()
    _, suffixes = folder_paths.folder_names_and_paths["loras"]
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(directory)], suffixes))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return directory


@pytest.fixture(scope="session")
def load_adapters(standard_nodes, trainer_outputs):
    def load_trained(model=None, roles=(SPA, SSE), **inputs):
        adapters = {role: trainer_outputs.adapters[role] for role in roles}
        return standard_nodes.load_adapters(adapters, model, **inputs)

    return load_trained


@pytest.fixture
def style_model(load_adapters):
    return load_adapters(roles=[SSE])


@pytest.fixture
def unet_calls(model):
    """Gets an item per UNet pass. The cache is cleared, so that inversions count."""
    from ultrastyle.comfyui.cache import CACHE

    CACHE.entries.clear()
    calls = []
    with model.model.diffusion_model.register_forward_hook(lambda *_: calls.append(None)):
        yield calls


@pytest.fixture(scope="session")
def content_latent(trainer_outputs):
    return trainer_outputs.latent["samples"]


@pytest.fixture(scope="session")
def sampler_inputs(encode_prompt, trainer_outputs):
    return {
        "positive": encode_prompt("a bird"),
        "negative": encode_prompt("blurry"),
        "latent_image": trainer_outputs.latent,
        "seed": 1,
        "steps": 4,
        "cfg": 3.0,
        "sampler_name": "euler",
        "scheduler": "normal",
    }


@pytest.fixture(scope="session")
def sample(standard_nodes, sampler_inputs):
    """Samples a few steps from the content latent, by default with the DIC sampler."""

    def run_sampler(model, *node_id, **inputs):
        return standard_nodes.run_sampler(model, *node_id, **sampler_inputs | inputs)["samples"]

    return run_sampler


@pytest.fixture(scope="session")
def sample_guided(run_node, sampler_inputs):
    """Like `sample`, through the DIC guider."""

    def run_sampler(model, **inputs):
        prompts = {
            "style_positive": sampler_inputs["positive"],
            "negative": sampler_inputs["negative"],
        }
        inputs = prompts | {"style_cfg": 3.0, "content_cfg": 3.0} | inputs
        return run_node(
            "SamplerCustomAdvanced",
            noise=run_node("RandomNoise", noise_seed=1),
            guider=run_node("UltraStyleDICGuider", model=model, **inputs),
            sampler=run_node("KSamplerSelect", sampler_name="euler"),
            sigmas=run_node("BasicScheduler", model=model, scheduler="normal", steps=4),
            latent_image=sampler_inputs["latent_image"],
        )[0]["samples"]

    return run_sampler


@pytest.fixture(scope="session")
def sample_merged(run_node, sample, encode_prompt):
    """The oracle for one branch: KSampler, with the adapter in Load LoRA and its trigger."""

    def run_ksampler(model, adapter, strength=1.0, **inputs):
        name = f"ultrastyle/{adapter.name}"
        model = run_node(
            "LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength
        )
        positive = encode_prompt("a bird", [adapter.metadata.trigger])
        return sample(model, "KSampler", **{"positive": positive} | inputs)

    return run_ksampler


@pytest.fixture(scope="session")
def create_controlnet():
    def create_random_network(unet_config):
        from comfy.cldm.cldm import ControlNet
        from ultrastyle.miniature.networks import init_weights

        config = {name: value for name, value in unet_config.items() if name != "out_channels"}
        network = ControlNet(**config, hint_channels=3)
        init_weights(network)
        return network

    return create_random_network


@pytest.fixture(scope="session")
def apply_controlnet(run_node, model, sampler_inputs, create_controlnet):
    """Returns the sampler's prompts with a random ControlNet applied to `image`."""
    from comfy.controlnet import ControlNet

    network = create_controlnet(model.model.model_config.unet_config)
    control = ControlNet(network, load_device=model.load_device)

    def apply_hint(image):
        prompts = {name: sampler_inputs[name] for name in ("positive", "negative")}
        outputs = run_node("ControlNetApplyAdvanced", control_net=control, image=image, **prompts)
        return dict(zip(prompts, outputs, strict=True))

    return apply_hint


@pytest.fixture
def inject_fault(monkeypatch):
    """Calls `action` at the start of the given training passes, in the middle of a step."""
    from ultrastyle.comfyui.training.denoiser import SDXLDenoiser

    predict_denoised = SDXLDenoiser.predict_denoised

    def patch_denoiser(pass_numbers, action):
        calls = []

        def predict_with_fault(*arguments):
            calls.append(None)
            if len(calls) in pass_numbers:
                action()
            return predict_denoised(*arguments)

        monkeypatch.setattr(SDXLDenoiser, "predict_denoised", predict_with_fault)

    return patch_denoiser


@pytest.fixture
def train_until_interrupt(inject_fault, lora_directory, train):
    """Cancels training in pass `pass_number`, and returns the checkpoint paths."""
    from comfy.model_management import InterruptProcessingException, interrupt_current_processing

    def run_trainer(pass_number, *overrides, **inputs):
        inject_fault({pass_number}, interrupt_current_processing)
        with pytest.raises(InterruptProcessingException):
            train(*overrides, **inputs)
        return list(lora_directory.rglob("*.resume"))

    return run_trainer


@pytest.fixture(scope="session")
def dino_metrics():
    """DINO only: the other models are gigabytes, so their loaders import a missing package."""
    from ultrastyle.metrics.perceptual import METRICS, PerceptualMetric, PerceptualMetrics

    with pytest.MonkeyPatch.context() as patch:
        for name in ("CLIP", "DreamSim"):
            patch.setitem(METRICS, name, PerceptualMetric(lambda: __import__("not_installed")))
        yield PerceptualMetrics()
