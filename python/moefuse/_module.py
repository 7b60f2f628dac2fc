"""What the torch modules have in common."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook

from moefuse._native import DeviceError, available_devices

if TYPE_CHECKING:
    from typing_extensions import Self


def require_tensor(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    return value


def resolve_device(device: torch.device | str) -> torch.device:
    """With the index of the current GPU filled in. Refuses a device that the library cannot run on."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if str(device) not in available_devices():
        raise DeviceError(f"device is {device}; moefuse can run on {', '.join(available_devices())} here")
    return device


def on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    if stream is None:
        return nullcontext()
    if not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream is a {type(stream).__name__}; it must be a torch.cuda.Stream")
    return torch.cuda.stream(stream)


class FixedTypes(torch.nn.Module):
    """A module whose buffers move between devices and keep their types.

    `model.to(torch.bfloat16)` would otherwise round a router's bias, which changes the choice of experts.
    """

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Module.__call__ in half the host time, when it would only call `forward`."""
        if (
            self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
            or self._compiled_call_impl is not None
            or _has_any_global_hook()
        ):
            return super().__call__(*arguments, **keywords)
        return self.forward(*arguments, **keywords)

    def _keep(self, name: str, tensor: Tensor | None, dtype: torch.dtype | None = None) -> None:
        if tensor is not None:
            tensor = require_tensor(tensor, name).detach().to(dtype=dtype)
        self.register_buffer(name, tensor)

    def _check_move(self, device: torch.device) -> None:
        """Raises if the module cannot move there."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def target(tensor: Tensor) -> torch.device:
            return fn(tensor.new_empty(0)).device

        # All are asked first, so that a refusal leaves nothing half moved.
        for module in self.modules():
            if isinstance(module, FixedTypes):
                for tensor in module.buffers(recurse=False):
                    module._check_move(target(tensor))
        super()._apply(lambda tensor: tensor.to(target(tensor)), recurse)
        return self
