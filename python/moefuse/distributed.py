"""One layer over several processes, on torch.distributed."""

from __future__ import annotations

from os import PathLike
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moefuse import _ops
from moefuse._module import FixedTypes, require_tensor
from moefuse.experts import Bank, Banks, Experts
from moefuse.moe import MoE

__all__ = ["AllReduceMoE", "AllToAllMoE"]

Value = TypeVar("Value")
Sharded = TypeVar("Sharded", bound="_ShardedMoE")


class _ShardedMoE(FixedTypes):
    def __init__(self, shard: MoE, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        if not isinstance(shard, MoE):
            raise TypeError(f"shard is a {type(shard).__name__}; it must be a moefuse.MoE")
        self.shard = shard
        self.group = group

    @classmethod
    def from_checkpoint(
        cls: type[Sharded],
        checkpoint: str | PathLike[str],
        layer: int,
        *,
        group: dist.ProcessGroup | None = None,
        tensor_parallel: int = 1,
        **options: Any,
    ) -> Sharded:
        """Loads this rank's part. Each run of `tensor_parallel` ranks splits the width of the same experts.

        The other options are MoE.from_checkpoint's.
        """
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if not isinstance(tensor_parallel, int) or tensor_parallel < 1 or size % tensor_parallel != 0:
            raise ValueError(f"tensor_parallel is {tensor_parallel!r}; it must divide the group's {size} ranks")
        shard = MoE.from_checkpoint(
            checkpoint,
            layer,
            expert_parallel=(rank // tensor_parallel, size // tensor_parallel),
            tensor_parallel=(rank % tensor_parallel, tensor_parallel),
            **options,
        )
        return cls(shard, group)


class AllReduceMoE(_ShardedMoE):
    """Every rank is given the same tokens, and returns the whole layer's output.

    Args:
        shard: This rank's part of the layer.
        group: By default, all processes.
    """

    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            total: Tensor = self.shard(x, token_ids, out_dtype=torch.float32)
            dist.all_reduce(total, group=self.group)
        return _ops.without_backward(total.to(x.dtype), x)


class AllToAllMoE(_ShardedMoE):
    """Every rank is given its own tokens, perhaps none. Each goes once to every rank that holds one of its experts.

    The arguments are AllReduceMoE's. All ranks build the layer together, and all make every call.
    """

    holders: Tensor
    """bool [ranks, E + 1]. The last column, which no rank holds, is where an id of -1 lands."""

    def __init__(self, shard: MoE, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(shard, group)
        device = shard.projection.device
        self.routed = Banks(bank for bank in shard.banks if not bank.shared)
        self._keep("holders", torch.stack(self._gather(_held_ids(self.routed, len(shard.projection)))).to(device))

        # Tokens stay at home for the shared expert, so each rank needs every slice of it.
        own = [(bank.experts.config, bank.experts.packed.cpu()) for bank in shard.banks if bank.shared]
        self.shared = torch.nn.ModuleList(
            Banks([Bank(Experts.from_config(config, packed=packed.to(device)), shared=True)])
            for slices in self._gather(own)
            for config, packed in slices
        )

    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        hidden = self.shard.hidden
        if require_tensor(x, "x").shape[-1:] != (hidden,):
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {hidden}]")
        with torch.no_grad():
            tokens = x.reshape(-1, hidden).contiguous()
            ids, weights = self.shard.router(self._logits(tokens), token_ids)
            total = self._shared_output(tokens, ids, weights)
            self._add_routed_output(total, tokens, ids, weights)
        return _ops.without_backward(total.to(x.dtype).view(x.shape), x)

    def _logits(self, tokens: Tensor) -> Tensor:
        return torch.nn.functional.linear(tokens.float(), self.shard.projection.float(), self.shard.projection_bias)

    def _shared_output(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate = self.shard.shared_gate
        gated = None if gate is None else torch.sigmoid(tokens.float() @ gate[0].float())
        total = torch.zeros_like(tokens, dtype=torch.float32)
        for part in self.shared:
            part(tokens, ids, weights, shared_weights=gated, add=total, out=total)
        return total

    def _add_routed_output(self, total: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor) -> None:
        wanted = self.holders[:, ids].any(dim=-1)  # [ranks, T]
        rows = wanted.nonzero()[:, 1]  # in order of rank
        counts, ones = wanted.sum(dim=1), [1] * len(wanted)
        sent, received = counts.tolist(), self._exchange(counts, ones, ones).tolist()

        arrivals = [self._exchange(tensor[rows], sent, received) for tensor in (tokens, ids, weights)]
        results = self._exchange(self.routed(*arrivals), received, sent)

        # No token appears twice in one rank's rows, so the order of each sum is fixed.
        for some_rows, some_results in zip(rows.split(sent), results.split(sent), strict=True):
            total.index_add_(0, some_rows, some_results.float())

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows, received, sent, group=self.group)
        return arrived

    def _gather(self, value: Value) -> list[Value]:
        values = [value] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, group=self.group)
        return values


def _held_ids(banks: Banks, experts: int) -> Tensor:
    held = torch.zeros(experts + 1, dtype=torch.bool, device="cpu")
    for bank in banks:
        local = torch.arange(bank.experts.config.experts, device="cpu")
        held[bank.first_expert + (local if bank.expert_map is None else (bank.expert_map >= 0).nonzero().cpu())] = True
    return held
