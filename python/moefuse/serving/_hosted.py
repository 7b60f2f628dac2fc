"""A bank that lives in a serving engine's own layer, which goes on loading, moving and reloading its weights.

One allocation serves in turn as the host's parameters, while its loader writes them, and as the packed bank:

    open      | w13_weight | w13_weight_scale | w2_weight | w2_weight_scale |
    packed    | moefuse_packed: a row for each expert                       |

So a reload needs no second copy of the model, and captured graphs keep their addresses. While packed, the host's
parameters are empty views at their own offsets. Load balancers skip those and move the rows of `moefuse_packed`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from logging import Logger
from typing import Any

import torch
from torch.nn import Module, Parameter

from moefuse import _native
from moefuse._module import resolve_device
from moefuse.activations import Activation, ReLU2
from moefuse.config import ExpertsConfig
from moefuse.experts import Experts
from moefuse.serving._parameters import UnsupportedError, bulky_shapes, read_weights

PACKED = "moefuse_packed"
_ALIGNMENT = 256


@dataclass(frozen=True)
class LayerOptions:
    """What a host knows of a layer, beside its parameters."""

    activation: Activation
    dtype: torch.dtype
    """The tokens' type."""
    interleaved: bool = False
    weights_on_input: bool = False
    batch_invariant: bool = False


class HostedExperts:
    """Raises UnsupportedError for a layer that moefuse cannot run. Changes nothing in it until pack()."""

    def __init__(self, layer: Module, options: LayerOptions) -> None:
        self.layer = layer
        self.options = options
        self._shapes = bulky_shapes(layer)
        self._bank: Experts | None = None
        try:
            self.device = resolve_device(self._parameters()[0].device)
            self.config = self._config()
        except (ValueError, TypeError, _native.DeviceError) as error:
            raise UnsupportedError(str(error)) from error
        if reason := self.config.why_unsupported():
            raise UnsupportedError(reason)
        if options.dtype != (torch.float16 if self.config.format == "f16" else torch.bfloat16):
            raise UnsupportedError(f"its tokens are {options.dtype}, and its weights {self.config.format}")

    def _parameters(self) -> list[Parameter]:
        return [getattr(self.layer, name) for name in self._shapes]

    def _weights(self) -> tuple[Any, ...]:
        gated = self.options.activation != ReLU2()
        return read_weights(self.layer, gated=gated, interleaved=self.options.interleaved)

    def _config(self) -> ExpertsConfig:
        _, up, _, vectors = self._weights()
        experts, intermediate, hidden = up.shape
        return ExpertsConfig(
            up.format,
            experts,
            hidden,
            intermediate,
            block=up.block,
            activation=self.options.activation,
            has_bias=any(bias is not None for bias in vectors.values()),
            weights_on_input=self.options.weights_on_input,
            batch_invariant=self.options.batch_invariant,
        )

    @property
    def is_open(self) -> bool:
        """Whether the host's parameters have the checkpoint's shapes."""
        return self._parameters()[0].numel() > 0

    @torch.no_grad()
    def pack(self) -> None:
        """Packs what the host has loaded, if anything. After the first time, at the same address."""
        if not self.is_open:
            return
        *matrices, vectors = self._weights()
        bank = Experts.from_config(self.config, device=self.device)
        bank.load_expert(0, *matrices, **vectors)
        if not hasattr(self.layer, PACKED):
            self._move_to_one_allocation(bank.packed.shape)
        getattr(self.layer, PACKED).copy_(bank.packed)
        for parameter in self._parameters():
            parameter.data = parameter.data.as_strided((0,), (1,))

    def _move_to_one_allocation(self, shape: torch.Size) -> None:
        parameters = self._parameters()
        *offsets, end = accumulate((-(-p.nbytes // _ALIGNMENT) * _ALIGNMENT for p in parameters), initial=0)
        size = max(end, -(-shape.numel() // _ALIGNMENT) * _ALIGNMENT)
        memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        for parameter, offset in zip(parameters, offsets, strict=True):
            parameter.data = memory[offset:].view(parameter.dtype)
        self.layer.register_parameter(PACKED, Parameter(memory[: shape.numel()].view(shape), requires_grad=False))

    @torch.no_grad()
    def open(self) -> None:
        """Gives up the packed bank, for a loader to write every expert again. Padding that it skips is zero."""
        for parameter, shape in zip(self._parameters(), self._shapes.values(), strict=True):
            parameter.data = parameter.data.as_strided((shape.numel(),), (1,)).view(shape)
            parameter.data.view(torch.uint8).zero_()

    @property
    def bank(self) -> Experts:
        """Over the layer's parameter as it is now, which the host may have swapped while reloading."""
        if self.is_open:
            raise RuntimeError("moefuse has not packed this layer's experts: their loading or update is unfinished")
        packed = getattr(self.layer, PACKED)
        if self._bank is None or self._bank.packed is not packed:
            self._bank = Experts.from_config(self.config, packed=packed)
        return self._bank


def adopt(layer: Module, describe: Callable[[Any], LayerOptions], name: str, logger: Logger) -> HostedExperts | None:
    """None if the layer is to stay with its host. Either way the log says so, once for all layers of a kind."""
    try:
        hosted = HostedExperts(layer, describe(layer))
    except UnsupportedError as reason:
        _once(logger.warning, f"moefuse leaves MoE layers to {name}: {reason}")
        return None
    _once(logger.info, f"moefuse {_native.__version__} runs the {hosted.config.format} experts on {hosted.device}")
    return hosted


@cache
def _once(log: Callable[[str], None], message: str) -> None:
    log(message)
