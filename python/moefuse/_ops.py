"""The forward calls, as functions of tensors, numbers and strings that write into their first arguments.

Each is also a torch operator, for compiled graphs alone: the dispatcher costs more host time than a whole eager call.
"""

from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moefuse import _native
from moefuse.config import layouts, router_config

Arguments = ParamSpec("Arguments")


def _operator(*writes: str) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    def register(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
        operator = torch.library.custom_op(f"moefuse::{function.__name__}", function, mutates_args=writes)

        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
            (operator if is_compiling() else function)(*arguments, **keywords)

        return call

    return register


@_operator("out", "workspace")
def banks(
    out: Tensor,
    workspace: Tensor | None,
    keys: str,
    packed: list[Tensor],
    first_experts: list[int],
    expert_maps: list[Tensor | None],
    shared: list[bool],
    x: Tensor,
    x_scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    shared_weights: Tensor | None,
    scale: float,
    add: Tensor | None,
    max_sms: int,
) -> None:
    columns = (layouts(keys), packed, first_experts, expert_maps, shared)
    _native.run_banks(columns, (x, x_scales), (ids, weights, shared_weights), out, (scale, add), (workspace, max_sms))


@_operator("out", "workspace")
def grouped(
    out: Tensor,
    workspace: Tensor | None,
    key: str,
    packed: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    starts: Tensor | None,
    counts: Tensor,
    max_sms: int,
) -> None:
    _native.run_grouped(layouts(key)[0], packed, (x, x_scales), (starts, counts), out, (workspace, max_sms))


@_operator("ids", "weights")
def route(
    ids: Tensor, weights: Tensor, key: str, tables: list[Tensor | None], logits: Tensor, token_ids: Tensor | None
) -> None:
    _native.run_router((router_config(key), *tables), (logits, token_ids), ids, weights)


@_operator("out", "workspace")
def moe(
    out: Tensor,
    workspace: Tensor | None,
    projection: list[Tensor | None],
    router_key: str,
    tables: list[Tensor | None],
    keys: str,
    packed: list[Tensor],
    first_experts: list[int],
    expert_maps: list[Tensor | None],
    shared: list[bool],
    x: Tensor,
    token_ids: Tensor | None,
    scale: float,
    add: Tensor | None,
    max_sms: int,
) -> None:
    router = (router_config(router_key), *tables)
    columns = (layouts(keys), packed, first_experts, expert_maps, shared)
    _native.run_moe(tuple(projection), router, columns, (x, token_ids), out, (scale, add), (workspace, max_sms))


# An operator, so that a compiled model raises when its backward pass runs and not when it is traced.
@torch.library.custom_op("moefuse::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "moefuse is for inference and has no backward pass; detach the layer's inputs, or train with other experts"
    )


_refuse_backward.register_fake(torch.empty_like)


class _NegativeZero(torch.autograd.Function):
    """The one number whose addition changes no bit, as a function of `source` that cannot be differentiated."""

    @staticmethod
    def forward(context: Any, source: Tensor) -> Tensor:
        context.shape = source.shape
        return source.new_full((), -0.0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        refused: Tensor = _refuse_backward(gradient)
        return refused.expand(context.shape)


def without_backward(out: Tensor, *sources: Tensor | None) -> Tensor:
    """Ties `out` to the sources that want a gradient, so that a backward pass raises and does not skip the layer."""
    if torch.is_grad_enabled():
        for source in sources:
            if source is not None and source.requires_grad:
                out.add_(_NegativeZero.apply(source))
    return out
