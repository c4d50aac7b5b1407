"""Fixtures for checkpoints, the `ultrastyle` command and its server."""

import subprocess

import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import pytest
import torch
from ultrastyle.comfyui.headless.download import find_comfyui
from ultrastyle.comfyui.headless.workspace import create_link
from ultrastyle.evaluation.benchmarks.random_sdxl import SDXL_CONFIG, WEIGHT_GAIN
from ultrastyle.evaluation.benchmarks.server import COMMAND, TIMEOUT_SECONDS, Server
from ultrastyle.miniature.networks import UNET_CONFIG, init_weights

CHECKPOINT_NAME = "sd_xl_base_1.0.safetensors"
# The smallest layout found that Load Checkpoint detects as SDXL: Segmind Vega's, narrowed.
SMALL_SDXL_CONFIG = UNET_CONFIG | {
    "model_channels": 320,
    "channel_mult": [1, 1, 1],
    "transformer_depth": [0, 0, 1, 1, 2, 2],
    "context_dim": 2048,
    "adm_in_channels": 2816,
}


def write_random_checkpoint(unet_config, vae, directory):
    """Yields a checkpoint of random weights with full-size text encoders and the real VAE."""
    config = comfy.supported_models.SDXL(unet_config | {"dtype": torch.float16})
    cpu = torch.device("cpu")
    model = comfy.model_patcher.ModelPatcher(config.get_model({}), cpu, cpu)
    clip = comfy.sd.CLIP(config.clip_target(), model_options={"dtype": torch.float16})
    # Every tensor reuses these values, which is faster than generating a billion.
    values = (WEIGHT_GAIN * torch.randn(2**26, generator=torch.Generator().manual_seed(0))).half()
    for network in (model.model.diffusion_model, clip.cond_stage_model):
        init_weights(network, lambda shape: values[: shape.numel()].view(shape))
    path = directory / "random sdxl.safetensors"
    with torch.inference_mode():
        comfy.sd.save_checkpoint(str(path), model, clip, vae)
    del model, clip, network
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def checkpoint(miniature, tmp_path_factory):
    """2 GB. Tests that use it are in the xdist group "checkpoint", so it is written once."""
    directory = tmp_path_factory.mktemp("small")
    yield from write_random_checkpoint(SMALL_SDXL_CONFIG, miniature[2], directory)


@pytest.fixture(scope="session")
def full_checkpoint(miniature, tmp_path_factory):
    """7 GB."""
    yield from write_random_checkpoint(SDXL_CONFIG, miniature[2], tmp_path_factory.mktemp("full"))


@pytest.fixture
def command_environment(tmp_path, monkeypatch):
    """A temporary home and working directory for subprocesses."""
    monkeypatch.setenv("COMFYUI_PATH", str(find_comfyui()))
    monkeypatch.setenv("ULTRASTYLE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(command_environment):
    return lambda *arguments: subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def start_server(home, checkpoint, *comfyui_options, **environment):
    """`checkpoint` is under SDXL's filename."""
    create_link(home / "workspace/models/checkpoints" / CHECKPOINT_NAME, checkpoint)
    return Server(home, *comfyui_options, **environment)
