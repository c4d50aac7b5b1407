"""The emulated device rejects what an accelerator rejects, or its tests would prove nothing."""

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from ultrastyle.tests.fake_device import emulate_device

CUDA = torch.device("cuda:0")


@pytest.mark.parametrize(
    "operation",
    [
        lambda gpu, cpu: gpu[:1].exp() + cpu,
        lambda gpu, cpu: linear(gpu, cpu),
        lambda gpu, cpu: torch.stack([gpu.sum(), cpu.sum()]),
        lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
        lambda gpu, cpu: cpu[gpu > 0],
        lambda gpu, cpu: gpu.cpu() * gpu,
        lambda gpu, cpu: gpu.new_zeros(2) * cpu,
        lambda gpu, cpu: torch.nn.Linear(2, 2).to(gpu.device)(cpu),
    ],
)
def test_mixed_devices_raise(operation):
    with emulate_device(CUDA):
        gpu, cpu = torch.ones(2, 2, device=CUDA), torch.ones(2, 2)
        with pytest.raises(RuntimeError, match="same device"):
            operation(gpu, cpu)


def test_scalars_indices_and_copies_cross_devices():
    with emulate_device(CUDA):
        gpu = torch.zeros(2, device=CUDA).copy_(torch.tensor([1.0, 2.0]))
        result = gpu[torch.tensor([1])] * torch.tensor(3.0)
        assert (result.device, result.tolist()) == (CUDA, [6])
        with pytest.raises(TypeError, match="numpy"):
            result.numpy()


def test_a_checkpointed_gradient_is_on_the_device():
    with emulate_device(CUDA):
        weight = torch.full((2,), 3.0, device=CUDA, requires_grad=True)
        output = checkpoint(lambda x: x * x.cpu().to(CUDA), weight, use_reentrant=False)
        [gradient] = torch.autograd.grad(output.sum(), [weight])
        assert (gradient.device, gradient.tolist()) == (CUDA, [6, 6])
