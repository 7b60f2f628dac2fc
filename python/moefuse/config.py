"""What a bank or a router is, apart from its tensors.

A compiled graph can hold strings and no objects, so each configuration also has a key: its fields as JSON.
"""

from __future__ import annotations

import json
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Any

import torch

from moefuse import _native
from moefuse.activations import Activation, SwiGLU


@dataclass(frozen=True)
class ExpertsConfig:
    """All that decides a bank's packed size and its arithmetic."""

    format: str
    experts: int
    hidden: int
    intermediate: int
    _: KW_ONLY
    activation: Activation = field(default_factory=SwiGLU)
    precision: str | None = None
    """The activations' type in both matrix products. None is the format's default."""
    has_bias: bool = False
    block: tuple[int, int] = (128, 128)
    """FP8: the rows and columns that share a scale."""
    block_offset: int = 0
    """FP8: how far into a scale block a shard of the intermediate dimension starts."""
    power_of_two_scales: bool = False
    """Precision fp8: round the activations' scales up, as DeepSeek-V4 does."""
    input_scale: float = 0.0
    """Precision nvfp4: the input's calibrated global scale. 0 finds one per token."""
    weights_on_input: bool = False
    """Routing weights scale an expert's input, not its output."""
    batch_invariant: bool = False
    """A token's bits do not depend on the rest of the batch."""

    def __post_init__(self) -> None:
        if not isinstance(self.activation, Activation):
            raise TypeError(f"activation is {self.activation!r}; it must be one such as moefuse.SwiGLU()")

    def why_unsupported(self) -> str | None:
        """Why no bank can be built to this configuration, or None if one can."""
        return _native.why_unsupported(self)

    def packed_bytes(self, device: torch.device | str) -> int:
        """The size of one expert's row of `Experts.packed`."""
        return _native.Layout(self, torch.device(device).type).packed_bytes()


@dataclass(frozen=True)
class RouterConfig:
    """A router's arguments, less its tables."""

    top_k: int
    scoring: str
    groups: int
    top_groups: int
    normalize: bool
    scale: float


def experts_config(fields: dict[str, Any]) -> ExpertsConfig:
    nested: dict[str, Any] = {"activation": Activation(**fields["activation"]), "block": tuple(fields["block"])}
    return ExpertsConfig(**fields | nested)


def layout_key(config: ExpertsConfig, device: torch.device) -> str:
    """Equal keys mean that packed bytes can be exchanged."""
    return json.dumps({"moefuse": _native.__version__, "device": device.type, "config": _native.experts_fields(config)})


@cache
def layouts(keys: str) -> tuple[_native.Layout, ...]:
    """From layout keys joined by commas."""
    banks = json.loads(f"[{keys}]")
    for bank in banks:
        if bank["moefuse"] != _native.__version__:
            raise ValueError(
                f"these experts were packed by moefuse {bank['moefuse']}, and this is {_native.__version__}; "
                "build them again from the checkpoint"
            )
    return tuple(_native.Layout(experts_config(bank["config"]), bank["device"]) for bank in banks)


def router_key(config: RouterConfig) -> str:
    return json.dumps(_native.router_fields(config))


@cache
def router_config(key: str) -> _native.RouterConfig:
    return _native.RouterConfig(RouterConfig(**json.loads(key)))
