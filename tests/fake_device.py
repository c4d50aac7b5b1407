"""Tensors that compute on the CPU and follow the device rules of an accelerator.

torch's FakeTensorMode has no values, so nothing could be trained or compared. Here, a flag on a
tensor's storage marks it as device memory. Views and `Parameter.data` then behave as on a GPU,
and autograd and inference mode see ordinary tensors.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns as CHECKPOINT_CHECKS
from ultrastyle.comfyui.training import block

CPU = torch.device("cpu")
# Their arguments may be on different devices. The result is on the first one's.
CROSS_DEVICE_FUNCTIONS = {"copy_", "expand_as", "view_as", "reshape_as", "data"}
CROSS_DEVICE_FUNCTIONS |= {"_has_compatible_shallow_copy_type"}
# Other functions accept a zero-dimensional CPU tensor as a scalar.
STRICT_FUNCTIONS = {"cat", "stack", "lerp", "lerp_"}


class DeviceGenerator(torch.Generator):
    """A CPU generator that reports the device it was created for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.reported_device = torch.device(device)

    @property
    def device(self):
        return self.reported_device


def list_tensors(values):
    """Several times faster than torch's `tree_leaves`."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in list_tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def is_on_device(tensor):
    with DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_device_memory")


def mark_on_device(values):
    for tensor in list_tensors(values):
        if not tensor.is_meta:
            tensor.untyped_storage().is_device_memory = True
    return values


def get_function_name(function):
    """Return the property's name for a getter or setter."""
    is_accessor = function.__name__ in ("__get__", "__set__")
    return (function.__self__ if is_accessor else function).__name__


def validate_same_device(name, tensors):
    is_inplace = name.endswith("_") and not name.endswith("__")
    for index, tensor in enumerate(tensors):
        is_scalar = tensor.ndim == 0 and name not in STRICT_FUNCTIONS
        if not is_on_device(tensor) and (not is_scalar or (is_inplace and index == 0)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but tensor {index} of {name} is "
                f"on {tensor.device}."
            )


class FakeDeviceMode(TorchFunctionMode):
    """Emulates `device`. On MPS, a non-blocking copy delivers NaN and float64 raises."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = get_function_name(function), kwargs or {}
        if function in (torch.autograd.grad, torch.autograd.backward):
            # Custom backward passes and gradient checkpointing run inside this call.
            with self:
                gradients = redispatch_function(function, types, args, kwargs)
            return mark_on_device(gradients) if is_on_device(list_tensors(args)[0]) else gradients
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move_tensor(name, *args, **kwargs)
        tensors = list_tensors((*args, *kwargs.values()))
        if name not in ("device", "_parse_to") and kwargs.get("device") is not None:
            return self.create_tensor(function, args, kwargs)
        if not any(map(is_on_device, tensors)):
            return function(*args, **kwargs)
        if name in ("device", "is_cpu", f"is_{self.device.type}"):
            return self.device if name == "device" else name != "is_cpu"
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"Cannot convert a {self.device} tensor to numpy.")
        if name in CROSS_DEVICE_FUNCTIONS or name.startswith("new_"):
            result = function(*args, **kwargs)
            return mark_on_device(result) if is_on_device(args[0]) else result
        if name in ("__getitem__", "__setitem__"):
            # An index may be on the CPU, and assignment to a slice is a copy.
            indices = list_tensors(args[1])
            if any(map(is_on_device, indices)) or (indices and name == "__setitem__"):
                validate_same_device(name, list_tensors((args[0], args[2:])))
        else:
            validate_same_device(name, tensors)
        self.validate_generator(kwargs, self.device)
        return mark_on_device(function(*args, **kwargs))

    def validate_generator(self, kwargs, device):
        if (generator := kwargs.get("generator")) and generator.device.type != device.type:
            raise RuntimeError(f"Expected a generator for {device}, not for {generator.device}.")

    def validate_dtype(self, tensor):
        if self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS does not support float64.")
        return tensor

    def create_tensor(self, function, args, kwargs):
        device = torch.device(kwargs["device"])
        self.validate_generator(kwargs, device)
        is_device = device.type == self.device.type
        result = function(*args, **kwargs | {"device": CPU if is_device else device})
        # as_tensor can return its argument.
        if any(result is argument for argument in args):
            return self.move_tensor("to", result, device)
        return mark_on_device(self.validate_dtype(result)) if is_device else result

    def move_tensor(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args = (name,)
        elif args and isinstance(other := args[0], Tensor):
            args = self.device if is_on_device(other) else other.device, other.dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        was_on_device = is_on_device(tensor)
        if not (device.type == self.device.type if device else was_on_device):
            return tensor.to(device, dtype, copy=copy or was_on_device)
        result = self.validate_dtype(tensor.to(CPU, dtype, copy=copy or not was_on_device))
        if non_blocking and not was_on_device and self.device.type == "mps":
            result.detach().fill_(torch.nan)
        return mark_on_device(result)


@contextmanager
def emulate_device(device):
    run_backward, run_attention = BackwardCFunction.apply, block.run_attention

    def run_marked_attention(*args):
        """Its backward pass calls an autograd node, which the mode does not see."""
        output, backward = run_attention(*args)
        return output, lambda gradient: mark_on_device(backward(gradient))

    with pytest.MonkeyPatch.context() as patch, FakeDeviceMode(device):
        patch.setattr(torch, "Generator", DeviceGenerator)
        # A custom backward pass receives gradients from built-in ones, which the mode does not see.
        patch.setattr(
            BackwardCFunction, "apply", lambda ctx, *args: run_backward(ctx, *mark_on_device(args))
        )
        patch.setattr(block, "run_attention", run_marked_attention)
        # Otherwise GradScaler disables itself.
        patch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
        # The default check also compares `device`, which it reads once with the mode suspended.
        patch.setitem(CHECKPOINT_CHECKS, "default", lambda tensor: (tensor.shape, tensor.dtype))
        yield
