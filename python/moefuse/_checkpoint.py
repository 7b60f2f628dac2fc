"""Checkpoints in a folder or on the Hugging Face Hub."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from moefuse import _native
from moefuse._module import resolve_device
from moefuse.config import experts_config
from moefuse.experts import Bank, Banks, Experts
from moefuse.router import Router

WHOLE = (0, 1)


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device | str
    precision: str | None = None
    batch_invariant: bool = False
    expert_parallel: tuple[int, int] = WHOLE
    tensor_parallel: tuple[int, int] = WHOLE


class Checkpoint:
    """Opening one reads the configuration alone. A hub's shards are fetched when a layer needs them."""

    def __init__(self, name: str | PathLike[str], revision: str | None = None) -> None:
        if not isinstance(name, str | PathLike):
            raise TypeError(f"checkpoint is a {type(name).__name__}; it must be a folder or a hub id")
        self._repository = name if isinstance(name, str) and _is_hub_id(name) else None
        if self._repository is None:
            self.folder = Path(name).expanduser()
        else:
            self.folder = _fetch_config(self._repository, revision)
            self.fetch("hf_quant_config.json", optional=True)
            self.fetch("model.safetensors.index.json", optional=True)
        self._reader = _native.Checkpoint(self.folder)

    def load(self, layer: int, options: LoadOptions) -> dict[str, Any]:
        """MoE's arguments."""
        parts = self._reader.load(*self._prepare(layer, options))
        return parts | {"router": Router(**parts["router"]), "banks": [_bank(**bank) for bank in parts["banks"]]}

    def load_routed(self, layer: int, options: LoadOptions) -> Banks:
        return Banks(_bank(**bank) for bank in self._reader.load_routed(*self._prepare(layer, options)))

    def _prepare(self, layer: int, options: LoadOptions) -> tuple[int, dict[str, object]]:
        device = resolve_device(options.device)
        for shard in self._reader.files(layer, options.expert_parallel):
            self.fetch(shard)
        return layer, vars(options) | {"device": str(device)}

    def fetch(self, file: str, *, optional: bool = False) -> bool:
        """Whether the folder now has it. Offline, an optional file that is not in the cache counts as absent."""
        if self._repository is not None:
            from huggingface_hub import errors, hf_hub_download

            # The folder's name is the commit, which keeps all files at one revision.
            with suppress(errors.EntryNotFoundError if optional else errors.RemoteEntryNotFoundError):
                hf_hub_download(self._repository, file, revision=self.folder.name)
        return (self.folder / file).exists()

    def shards(self) -> list[Path]:
        """Fetches them all."""
        for shard in (shards := self._reader.all_files()):
            if not self.fetch(shard):
                raise _native.CheckpointError(f"{self.folder / shard} is missing, and the whole model needs it")
        return [self.folder / shard for shard in shards]

    def dequantized_linears(self) -> list[tuple[str, list[str], torch.Tensor]]:
        """The quantized modules beside the routed experts: each one's name, tensors' names and bfloat16 weight."""
        return self._reader.dequantized_linears()


def _bank(config: dict[str, Any], packed: torch.Tensor, **placement: Any) -> Bank:
    return Bank(Experts.from_config(experts_config(config), packed=packed), **placement)


def _is_hub_id(name: str) -> bool:
    return not Path(name).exists() and name.count("/") <= 1 and not name.startswith(("/", ".", "~"))


def _fetch_config(repository: str, revision: str | None) -> Path:
    """Returns the folder in the hub's cache."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json", revision=revision)).parent
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise _native.CheckpointError(f"{repository} is no folder, and the hub gave no config.json: {error}") from error
