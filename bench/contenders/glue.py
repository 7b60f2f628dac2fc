"""The steps around a peer's matrix products, as Triton kernels, so that slow glue is not held against the peer."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads a kernel's annotations as its types.

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_COUNTER_STRIDE = tl.constexpr(32)  # a cache line each
_SPAN = tl.constexpr(1024)  # elements per program


@triton.jit
def _count(ids, ranks, counters, routes, experts):
    route = tl.program_id(0) * _SPAN + tl.arange(0, _SPAN)
    expert = tl.load(ids + route, route < routes, experts)
    local = expert < experts
    tl.store(ranks + route, tl.atomic_add(counters + expert * _COUNTER_STRIDE, 1, local, sem="relaxed"), local)


@triton.jit(do_not_specialize=["block"])
def _place(
    ids, counters, ranks, rows, order, block_experts, offsets, routes, experts, block,
    permuted: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    every = tl.arange(0, width)
    counts = tl.load(counters + every * _COUNTER_STRIDE, every < experts, 0)
    padded = tl.cdiv(counts, block) * block
    starts = tl.cumsum(padded, 0) - padded
    program, lane = tl.program_id(0), tl.arange(0, _SPAN)
    if program < experts:  # describes one expert's blocks
        start = tl.sum(tl.where(every == program, starts, 0))
        count = tl.sum(tl.where(every == program, counts, 0))
        blocks = tl.cdiv(count, block)
        tl.store(offsets + program + 1, start + blocks * block)
        if not permuted:
            tl.store(order + start + count + lane, routes, count + lane < blocks * block)
            first = 0
            while first < blocks:
                tl.store(block_experts + start // block + first + lane, program, first + lane < blocks)
                first += _SPAN
    else:  # places a span of routes
        route = (program - experts) * _SPAN + lane
        expert = tl.load(ids + route, route < routes, experts)
        local = expert < experts
        place = tl.gather(starts, tl.where(local, expert, 0), 0) + tl.load(ranks + route, local, 0)
        tl.store(order + place, route, local)
        tl.store(rows + route, tl.where(local, place if permuted else route, -1), route < routes)


@triton.jit
def _scatter(x, rows, out, hidden, top_k: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    values = tl.load(x + token * hidden + column, column < hidden)
    for slot in tl.static_range(top_k):
        row = tl.load(rows + token * top_k + slot).to(tl.int64)
        tl.store(out + row * hidden + column, values, (column < hidden) & (row >= 0))


@triton.jit
def _swiglu(gate_up, live_rows, out, width):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    live = (column < width) & (row < tl.load(live_rows))
    gate = tl.load(gate_up + 2 * row * width + column, live).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + column, live).to(tl.float32)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, live)


@triton.jit
def _combine(results, rows, weights, out, counters, experts, hidden, top_k: tl.constexpr, width: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    total = tl.zeros((_SPAN,), tl.float32)
    for slot in tl.static_range(top_k):
        row = tl.load(rows + token * top_k + slot).to(tl.int64)
        values = tl.load(results + row * hidden + column, (column < hidden) & (row >= 0), 0)
        total += values.to(tl.float32) * tl.load(weights + token * top_k + slot)
    tl.store(out + token * hidden + column, total, column < hidden)
    if token + tl.program_id(1) == 0:  # spares the next call a launch
        every = tl.arange(0, width)
        tl.store(counters + every * _COUNTER_STRIDE, 0, every < experts)


class Plan(NamedTuple):
    ranks: Tensor
    """[T, k]: each route's place among its expert's."""
    rows: Tensor
    """[T, k]: the row of each route's results, or -1 if its expert is not local."""
    order: Tensor
    """The routes by expert, each expert's padded to whole blocks with T k."""
    block_experts: Tensor
    offsets: Tensor
    """[E + 1]: where each expert starts in `order`."""


class Glue:
    """A call starts with `plan` and ends with `combine`, which resets the counters."""

    def __init__(self, experts: int, device: str) -> None:
        self.experts = experts
        self.width = max(triton.next_power_of_2(experts), 32)
        self.counters = torch.zeros(experts * _COUNTER_STRIDE.value, dtype=torch.int32, device=device)
        self.offsets = torch.zeros(experts + 1, dtype=torch.int32, device=device)

    def plan(self, ids: Tensor, block: int | None = None, ranks: Tensor | None = None) -> Plan:
        """With a `block`, results stay in the routes' order. Without one they are sorted by expert.

        `ranks` are those of an earlier plan of the same call.
        """
        routes, size = ids.numel(), block or 1
        blocks = triton.cdiv(routes, size) + min(routes, self.experts)
        spans = triton.cdiv(routes, _SPAN.value)
        if ranks is None:
            ranks = torch.empty_like(ids)
            _count[(spans,)](ids, ranks, self.counters, routes, self.experts)
        plan = Plan(ranks, torch.empty_like(ids), ids.new_empty(blocks * size), ids.new_empty(blocks), self.offsets)
        _place[(self.experts + spans,)](
            ids, self.counters, *plan, routes, self.experts, size, block is None, self.width
        )
        return plan

    def combine(self, results: Tensor, plan: Plan, weights: Tensor) -> Tensor:
        (tokens, top_k), hidden = weights.shape, results.shape[1]
        out = results.new_empty(tokens, hidden)
        _combine[_grid(out)](results, plan.rows, weights, out, self.counters, self.experts, hidden, top_k, self.width)
        return out


def scatter(x: Tensor, plan: Plan) -> Tensor:
    out = x.new_empty(plan.rows.numel(), x.shape[1])
    _scatter[_grid(x)](x, plan.rows, out, x.shape[1], plan.rows.shape[1])
    return out


def swiglu(gate_up: Tensor, plan: Plan) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _swiglu[_grid(out)](gate_up, plan.offsets[-1:], out, out.shape[1])
    return out


def _grid(matrix: Tensor) -> tuple[int, int]:
    return len(matrix), triton.cdiv(matrix.shape[1], _SPAN.value)
