"""A training pass on fake CUDA tensors, which have no values, does nothing that a graph forbids."""

import pytest
import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from ultrastyle.comfyui.training.denoiser import SDXLDenoiser
from ultrastyle.comfyui.training.unet import MemoryPolicy
from ultrastyle.config import SPA, SSE, TrainingConfig, build_adapter_config
from ultrastyle.training.dataset import EncodedImage
from ultrastyle.training.lora import bind_flat_weights, list_lora_matrices
from ultrastyle.training.trainer import AdapterTrainer

CUDA = torch.device("cuda:0")
ATEN = torch.ops.aten
# What `scaled_dot_product_attention` selects from on a GPU.
KERNELS = {
    "flash": ATEN._scaled_dot_product_flash_attention,
    "efficient": lambda *heads: ATEN._scaled_dot_product_efficient_attention(*heads, None, True),
    "cudnn": lambda *heads: ATEN._scaled_dot_product_cudnn_attention(*heads, None, True),
}


class HostAccessError(Exception):
    pass


class HostAccessGuard(TorchDispatchMode):
    """Rejects a transfer in either direction, and a host scalar, which a graph would freeze."""

    operator_count = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
        if operation.namespace == "aten" and any(item.device.type == "cpu" for item in tensors):
            raise HostAccessError(operation)
        self.operator_count += 1
        return result


@pytest.mark.parametrize(
    "function",
    [
        float,
        torch.Tensor.cpu,
        torch.nonzero,
        lambda x: x + torch.ones(1).to(x),
        lambda x: x * torch.ones(()),
    ],
)
def test_the_guard_detects_each_violation(function):
    errors = HostAccessError, DataDependentOutputException, DynamicOutputShapeException
    with FakeTensorMode():
        x = torch.empty(1, device=CUDA)
        with HostAccessGuard(), pytest.raises(errors):
            function(x)


@torch.no_grad()
def run_backward(loss):
    """Replaces the autograd engine, which needs a driver for CUDA tensors."""
    nodes, pending = {}, [loss.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in nodes and not hasattr(node, "variable"):
            nodes[node] = [None] * len(node._input_metadata)
            pending += [parent for parent, _ in node.next_functions]
    nodes[loss.grad_fn] = [torch.ones_like(loss)]
    for node in sorted(nodes, key=lambda item: -item._sequence_nr()):
        gradients = tree_leaves(getattr(node, "apply", node)(*nodes[node]))
        # A custom function also returns a value for each argument that is not a tensor.
        gradients = gradients[-len(node.next_functions) :]
        for (parent, index), gradient in zip(node.next_functions, gradients, strict=True):
            if parent in nodes and gradient is not None:
                reduced = gradient.sum_to_size(parent._input_metadata[index].shape)
                total = nodes[parent][index]
                nodes[parent][index] = reduced if total is None else total + reduced


@pytest.mark.parametrize(
    ("role", "always_checkpoint", "kernel"),
    [(SPA, False, "flash"), (SPA, True, "efficient"), (SSE, False, "cudnn"), (SSE, True, "flash")],
    ids=str,
)
def test_a_pass_can_be_captured(model, clip, monkeypatch, role, always_checkpoint, kernel):
    monkeypatch.setattr(torch.autograd, "backward", run_backward)
    options = TrainingConfig(resolution=96, convolutions=True)
    config = build_adapter_config(role, options, 0)
    denoiser = SDXLDenoiser(model, clip, {config: 144}, MemoryPolicy(always_checkpoint))
    denoiser.compute_attention = lambda *heads: KERNELS[kernel](*heads)[0]
    images = [EncodedImage(torch.randn(1, 4, 12, 12), torch.rand(1, 1, 12, 12))]
    trainer = AdapterTrainer(denoiser, config, images)
    samples, lora = trainer.batch_sampler.sample_batch(1), trainer.lora

    def create_fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)

    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in denoiser.network.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(create_fake(weight), False))
        denoiser.contexts[role] = create_fake(denoiser.contexts[role])
        matrices = list_lora_matrices(denoiser.network, config)
        lora.gradient = bind_flat_weights(matrices, create_fake(lora.compute_weights))
        samples = tree_map_only(torch.Tensor, create_fake, samples)
        # The warm-up.
        trainer.run_pass(lora, samples)
        with HostAccessGuard() as guard:
            outputs = trainer.run_pass(lora, samples)
    assert guard.operator_count > 1000
    assert [output.device for output in outputs] == [CUDA] * 3
