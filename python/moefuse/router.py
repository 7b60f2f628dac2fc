"""Chooses each token's experts and their weights."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from moefuse import _native, _ops
from moefuse._module import FixedTypes, require_tensor
from moefuse.config import RouterConfig, router_config, router_key


class Router(FixedTypes):
    """Scores in float32. Ties go to the lower expert.

    Args:
        top_k: Experts per token.
        scoring: What turns a logit into a score.
        bias: [E], added to the scores for the choice alone and never to the weights.
        groups: Experts form this many equal runs, of which the best `top_groups` compete.
        normalize: Divide the chosen scores by their sum.
        scale: Multiplies the weights last.
        expert_scale: [E], multiplies an expert's weight.
        hash_table: Integers [vocabulary, top_k] that fix the choice by token id.
    """

    bias: Tensor | None
    expert_scale: Tensor | None
    hash_table: Tensor | None

    def __init__(
        self,
        top_k: int,
        scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
        *,
        bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
        expert_scale: Tensor | None = None,
        hash_table: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._config = RouterConfig(top_k, scoring, groups, top_groups, normalize, scale)
        self._key = router_key(self._config)
        self._keep("bias", bias, torch.float32)
        self._keep("expert_scale", expert_scale, torch.float32)
        self._keep("hash_table", hash_table)
        _native.check_router(self._members())

    @property
    def config(self) -> RouterConfig:
        return self._config

    def forward(self, logits: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From logits [..., E] to int32 ids and float32 weights, both [..., top_k]. A hash table needs `token_ids`."""
        if require_tensor(logits, "logits").dim() == 0 or logits.shape[-1] == 0:
            raise ValueError(f"logits has shape {list(logits.shape)}; it must be [..., E]")
        top_k = self._config.top_k
        ids = logits.new_empty((*logits.shape[:-1], top_k), dtype=torch.int32)
        weights = torch.empty_like(ids, dtype=torch.float32)
        rows = logits.reshape(-1, logits.shape[-1])
        _ops.route(ids.view(-1, top_k), weights.view(-1, top_k), self._key, self._tables(), rows, flat_ids(token_ids))
        return ids, _ops.without_backward(weights, logits)

    def _tables(self) -> list[Tensor | None]:
        return [self.bias, self.expert_scale, self.hash_table]

    def _members(self) -> tuple[object, ...]:
        return (router_config(self._key), *self._tables())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self._config).items())


def flat_ids(token_ids: Tensor | None) -> Tensor | None:
    return None if token_ids is None else require_tensor(token_ids, "token_ids").reshape(-1)
