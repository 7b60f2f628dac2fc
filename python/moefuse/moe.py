"""A whole Mixture-of-Experts layer: router, routed experts and shared expert."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike

import torch
from torch import Tensor

from moefuse import _native, _ops
from moefuse._checkpoint import WHOLE, Checkpoint, LoadOptions
from moefuse._module import FixedTypes, on_stream, require_tensor
from moefuse.experts import Bank, Banks, Experts, output_for
from moefuse.router import Router, flat_ids


class MoE(FixedTypes):
    """A router and its banks.

    Args:
        projection: [E, H], from tokens to logits, in the tokens' type or float32.
        router: From logits to routes.
        banks: The routed experts, and a shared one if there is any.
        projection_bias: [E], added to the logits.
        shared_gate: [1, H], typed like the projection: weights the shared expert by sigmoid(x . shared_gate).
    """

    projection: Tensor
    projection_bias: Tensor | None
    shared_gate: Tensor | None

    def __init__(
        self,
        projection: Tensor,
        router: Router,
        banks: Experts | Iterable[Bank | Experts],
        *,
        projection_bias: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(router, Router):
            raise TypeError(f"router is a {type(router).__name__}; it must be a moefuse.Router")
        self._keep("projection", projection)
        self._keep("projection_bias", projection_bias, torch.float32)
        self._keep("shared_gate", shared_gate)
        self.router = router
        self.banks = Banks([banks] if isinstance(banks, Experts) else banks)
        self.workspace_bytes(0)  # refuses parts that do not belong together

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: str | PathLike[str],
        layer: int,
        *,
        device: torch.device | str = "cpu",
        precision: str | None = None,
        batch_invariant: bool = False,
        expert_parallel: tuple[int, int] = WHOLE,
        tensor_parallel: tuple[int, int] = WHOLE,
        revision: str | None = None,
    ) -> MoE:
        """Loads one layer from a folder, or from the Hugging Face Hub, fetching only the shards that hold it.

        `precision` is by default that of the model's reference code, but bf16 for NVFP4. `expert_parallel` and
        `tensor_parallel` are (rank, size); a sharded layer returns its rank's part of the sum.
        """
        options = LoadOptions(device, precision, batch_invariant, expert_parallel, tensor_parallel)
        return cls(**Checkpoint(checkpoint, revision).load(layer, options))

    @property
    def hidden(self) -> int:
        return self.projection.shape[1]

    def _projection(self) -> list[Tensor | None]:
        return [self.projection, self.projection_bias, self.shared_gate]

    def workspace_bytes(self, tokens: int) -> int:
        """Never shrinks as `tokens` grows."""
        return _native.moe_workspace_bytes(
            tuple(self._projection()), self.router._members(), self.banks._members(), tokens
        )

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        *,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        workspace: Tensor | None = None,
        scale: float = 1.0,
        add: Tensor | None = None,
        max_sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Tensor:
        """From [..., H] to [..., H], with Experts.forward's options. A hash-routed layer needs `token_ids` [...]."""
        if require_tensor(x, "x").dim() == 0 or x.shape[-1] == 0:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {self.hidden}]")
        router, banks = self.router, self.banks
        with on_stream(stream):
            out = output_for(x, out, out_dtype)
            rows = _rows(x, "x", x)
            _ops.moe(
                _rows(out, "out", x, copy=False),
                workspace,
                self._projection(),
                router._key,
                router._tables(),
                *banks._columns(),
                rows if rows.stride(1) == 1 else rows.contiguous(),
                flat_ids(token_ids),
                scale,
                None if add is None else _rows(add, "add", x),
                max_sms,
            )
            return _ops.without_backward(out, x, add)


def _rows(tensor: Tensor, name: str, x: Tensor, *, copy: bool = True) -> Tensor:
    """As [T, H]."""
    if require_tensor(tensor, name).shape != x.shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have x's, {list(x.shape)}")
    if tensor.dim() == 2:
        return tensor
    if not copy and not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}; it must be contiguous, or have two dimensions")
    return tensor.reshape(-1, x.shape[-1])
