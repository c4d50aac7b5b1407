"""Fixtures that make ComfyUI move models between devices on a machine without a GPU."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import comfy.model_management as management
import psutil
import pytest
import torch
from comfy.cli_args import args
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from torch.nn.modules.module import register_module_forward_pre_hook
from ultrastyle.comfyui.headless.workflows import StandardNodes
from ultrastyle.tests.fake_device import emulate_device

GIB = 2**30
requires_cpu_mode = pytest.mark.skipif(
    not management.cpu_mode(), reason="emulates a GPU, but ComfyUI is using a real one"
)


def unload_models():
    with torch.inference_mode():
        management.unload_all_models()


@pytest.fixture
def use_device(run_node, monkeypatch):
    """Returns a function that configures ComfyUI for a device and loads the miniature.

    `cpu:0` becomes every load and offload device. Tensors report `cpu`, so each move is a copy.
    `cuda` and `mps` are emulated, and their driver reports `gpu_name`, `capability` and
    `free_bytes`.
    """
    with ExitStack() as stack:

        def load_miniature(
            device, gpu_only=False, gpu_name="RTX 4090", capability=8, free_bytes=8 * GIB
        ):
            device = torch.device(device)
            unload_models()
            vram_state = management.VRAMState.NORMAL_VRAM
            if device.type == "cpu":
                monkeypatch.setattr(management, "get_torch_device", lambda: device)
            else:
                emulate_driver(monkeypatch, device, gpu_name, capability, free_bytes)
                stack.enter_context(emulate_device(device))
            if gpu_only or device.type == "cpu":
                monkeypatch.setattr(args, "gpu_only", True)
                vram_state = management.VRAMState.HIGH_VRAM
            monkeypatch.setattr(management, "vram_state", vram_state)
            stack.callback(unload_models)
            # fp32, so that results equal the CPU's. FORCE_FP32 would keep CLIP off the device.
            monkeypatch.setattr(args, "fp32_vae", True)
            nodes = StandardNodes.load_checkpoint(run_node, None)
            monkeypatch.setattr(management, "FORCE_FP32", True)
            return nodes

        yield load_miniature


def emulate_driver(monkeypatch, device, gpu_name, capability, free_bytes):
    properties = SimpleNamespace(name=gpu_name, major=capability, minor=0)
    statistics = {"active_bytes.all.current": 0, "reserved_bytes.all.current": 0}
    for name, value in {
        # torch.device(0) would require a driver.
        "current_device": device,
        "device_count": 1,
        "get_device_properties": properties,
        "is_bf16_supported": True,
        "mem_get_info": (free_bytes, free_bytes),
        "memory_stats": statistics,
        "set_device": None,
        "synchronize": None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: None)
    if device.type == "mps":
        # MPS allocates from system memory.
        memory = psutil.virtual_memory()._replace(available=free_bytes)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    state = management.CPUState.MPS if device.type == "mps" else management.CPUState.GPU
    monkeypatch.setattr(management, "cpu_state", state)


def get_model_inputs(nodes):
    return {"model": nodes.model, "clip": nodes.clip, "vae": nodes.vae}


@contextmanager
def record_unet_passes():
    """Yields the devices and dtypes of the UNet's base weights, and the dtypes of its input."""
    record = SimpleNamespace(weight_devices=set(), weight_dtypes=set(), input_dtypes=set())

    def record_pass(module, inputs):
        if isinstance(module, UNetModel):
            weights = [weight for name, weight in module.named_parameters() if "lora_" not in name]
            record.weight_devices |= {weight.device.type for weight in weights}
            record.weight_dtypes |= {weight.dtype for weight in weights}
            record.input_dtypes.add(inputs[0].dtype)

    with register_module_forward_pre_hook(record_pass):
        yield record
