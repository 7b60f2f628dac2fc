"""Banks of experts, and the calls that run one or several of them on routed tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moefuse import _native, _ops
from moefuse._module import FixedTypes, on_stream, require_tensor, resolve_device
from moefuse.activations import Activation, ReLU2, SwiGLU
from moefuse.config import ExpertsConfig, layout_key, layouts
from moefuse.quantized import Weights

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TOKEN_TYPES = (torch.bfloat16, torch.float16)


class ExpertVectors(TypedDict, total=False):
    """What experts may have beside their matrices."""

    gate_bias: Tensor | None  # [E, I]
    up_bias: Tensor | None  # [E, I]
    down_bias: Tensor | None  # [E, H]
    alpha: Tensor | None  # float32 [E], like the next two: each expert's own activation parameters
    beta: Tensor | None
    limit: Tensor | None
    down_input_scale: Tensor | None  # float32 [E], precision nvfp4: the intermediate's calibrated global scale


def _expert_weights(gate: Weights | None, up: Weights, down: Weights, vectors: ExpertVectors) -> dict[str, object]:
    known = ExpertVectors.__annotations__
    for name in vectors.keys() - known.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    return {**dict.fromkeys(known), **vectors, "gate": gate, "up": up, "down": down}


class Experts(FixedTypes):
    """Experts of one format and width, packed for one device.

    Args:
        gate: [E, I, H], or None for ungated experts. Like `up` and `down`, a Quantized or a 16-bit tensor.
        up: [E, I, H].
        down: [E, H, I].
        activation: SwiGLU() by default, or ReLU2() without a gate.
        device: Where to pack. By default, where `packed` or else the weights are.
        packed: The caller's own storage: uint8 [E, config.packed_bytes(device)].
        vectors: Biases and per-expert parameters; see ExpertVectors.

    The other arguments are ExpertsConfig's.
    """

    packed: Tensor
    """uint8 [E, bytes], looked up at each call. All that belongs to expert e is in row e. Not a file format."""

    def __init__(
        self,
        gate: Weights | None,
        up: Weights,
        down: Weights,
        *,
        activation: Activation | None = None,
        precision: str | None = None,
        batch_invariant: bool = False,
        power_of_two_scales: bool = False,
        input_scale: float = 0.0,
        weights_on_input: bool = False,
        device: torch.device | str | None = None,
        packed: Tensor | None = None,
        **vectors: Unpack[ExpertVectors],
    ) -> None:
        options = ExpertsConfig(
            *("", 0, 0, 0),  # the weights say what these are
            activation=activation or (ReLU2() if gate is None else SwiGLU()),
            precision=precision,
            batch_invariant=batch_invariant,
            power_of_two_scales=power_of_two_scales,
            input_scale=input_scale,
            weights_on_input=weights_on_input,
        )
        config = replace(options, **_native.shape_fields(_expert_weights(gate, up, down, vectors), options))
        self._set_up(config, up.device if device is None and packed is None else device, packed)
        self.load_expert(0, gate, up, down, **vectors)

    @classmethod
    def from_config(
        cls, config: ExpertsConfig, *, device: torch.device | str | None = None, packed: Tensor | None = None
    ) -> Experts:
        """A bank for load_expert to fill, or one over `packed` as it is, which may already hold experts."""
        if not isinstance(config, ExpertsConfig):
            raise TypeError(f"config is a {type(config).__name__}; it must be a moefuse.ExpertsConfig")
        experts = cls.__new__(cls)
        experts._set_up(config, device, packed)
        return experts

    def _set_up(self, config: ExpertsConfig, device: torch.device | str | None, packed: Tensor | None) -> None:
        super().__init__()
        if reason := config.why_unsupported():
            raise ValueError(reason)
        if packed is None:
            device = resolve_device(torch.get_default_device() if device is None else device)
            packed = torch.zeros((config.experts, config.packed_bytes(device)), dtype=torch.uint8, device=device)
        elif require_tensor(packed, "packed").device != resolve_device(device or packed.device):
            raise ValueError(f"packed is on {packed.device}, and device is {device}; they must agree")
        self._config = replace(config, precision=_native.experts_fields(config)["precision"])
        self._key = layout_key(config, packed.device)
        self._layout().check(packed)
        self.register_buffer("packed", packed)

    @property
    def config(self) -> ExpertsConfig:
        return self._config

    def _layout(self) -> _native.Layout:
        return layouts(self._key)[0]

    def load_expert(
        self, expert: int, gate: Weights | None, up: Weights, down: Weights, **vectors: Unpack[ExpertVectors]
    ) -> None:
        """Repacks one expert in place, or several from `expert` on, from any device. Captured graphs see the change.

        Weights that are refused leave the bank as it was.
        """
        if isinstance(source := getattr(up, "data", None), Tensor) and source.is_cuda:
            torch.cuda.current_stream(source.device).synchronize()  # it need not be the stream that packs
        self._layout().load(self.packed, {"expert": expert, **_expert_weights(gate, up, down, vectors)})

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """Never shrinks as `tokens` grows."""
        return Banks([self]).workspace_bytes(tokens, top_k)

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        x_scales: Tensor | None = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        workspace: Tensor | None = None,
        expert_map: Tensor | None = None,
        first_expert: int = 0,
        scale: float = 1.0,
        add: Tensor | None = None,
        max_sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Tensor:
        """scale * (the weighted sum of each token's experts) + add, summed in float32.

        Args:
            x: [T, H] in bfloat16 (float16 for an f16 bank), or in E4M3 with `x_scales`.
            ids: int32 or int64 [T, k]. An id that the bank does not hold counts for nothing.
            weights: Floats [T, k]. None if the ids are int32 (id << 16) | the weight's bfloat16 bits.
            x_scales: float32 [T, H/128] for precision fp8, E8M0 [T, H/32] for mxfp8, with any strides.
            out: [T, H]. It may be exactly `x` or `add`, and overlaps nothing else.
            out_dtype: Of a new output: the bank's 16-bit type by default, or float32.
            workspace: uint8 [workspace_bytes(T, k)] with any contents. By default, from torch's allocator.
            expert_map: int32: each id's expert in this bank, or -1.
            first_expert: The id of the bank's first expert.
            max_sms: The GPU multiprocessors, or CPU threads, that the call may hold. 0 is all.
            stream: By default, the current one.
        """
        # Decoding makes this call for every layer and token, so the usual case enters no context and no wrapper.
        if stream is not None:
            with on_stream(stream):
                return Experts.forward(
                    self, x, ids, weights, x_scales=x_scales, out=out, out_dtype=out_dtype, workspace=workspace,
                    expert_map=expert_map, first_expert=first_expert, scale=scale, add=add, max_sms=max_sms,
                )  # fmt: skip
        out = output_for(x, out, out_dtype)
        if is_compiling():
            columns = (self._key, [self.packed], [first_expert], [expert_map], [False])
            _ops.banks(out, workspace, *columns, x, x_scales, ids, weights, None, scale, add, max_sms)
        else:
            # Module.__getattr__ is slow. It is still needed where a host has made `packed` a parameter.
            packed = self._buffers.get("packed")
            packed = self.packed if packed is None else packed
            bank = (layouts(self._key), (packed,), (first_expert,), (expert_map,), (False,))
            _native.run_banks(bank, (x, x_scales), (ids, weights, None), out, (scale, add), (workspace, max_sms))
        return _ops.without_backward(out, x, weights, add)

    def grouped_workspace_bytes(self, rows: int) -> int:
        return self._layout().grouped_workspace_bytes(self.packed, rows)

    def forward_grouped(
        self,
        x: Tensor,
        counts: Tensor,
        starts: Tensor | None = None,
        *,
        x_scales: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
        max_sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Tensor:
        """Runs each expert on its own rows of `x`, unweighted. Other rows are neither read nor written.

        `counts` and `starts` are int32 [E] on the device. `x` is [R, H], or [E, capacity, H] without `starts`.
        """
        with on_stream(stream):
            out = output_for(x, out, None)
            _ops.grouped(out, workspace, self._key, self.packed, x, x_scales, starts, counts, max_sms)
            return _ops.without_backward(out, x)

    def _check_move(self, device: torch.device) -> None:
        if device.type != self.packed.device.type:
            raise ValueError(
                f"experts packed on {self.packed.device} cannot move to {device}, where the layout differs; "
                f"build them there, with device='{device}'"
            )

    def get_extra_state(self) -> Tensor:
        """What the packed bytes mean, as a tensor so that safetensors can hold it."""
        return torch.frombuffer(bytearray(self._key.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if (saved := bytes(state.tolist()).decode()) != self._key:
            raise ValueError(f"the state dict holds experts packed as {saved}; this bank takes {self._key}")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # torch looks at the extra state only once it has overwritten the buffers.
        if f"{prefix}packed" in state_dict:
            if f"{prefix}_extra_state" not in state_dict:
                raise ValueError(f"the state dict has {prefix}packed without {prefix}_extra_state, which describes it")
            self.set_extra_state(state_dict[f"{prefix}_extra_state"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        config = self._config
        return (
            f"{config.format!r}, experts={config.experts}, hidden={config.hidden}, intermediate={config.intermediate}, "
            f"activation={config.activation.kind!r}, precision={config.precision!r}"
        )


def output_for(x: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    if out is None:
        # new_empty takes twice the host time of empty_like, and keywords add a quarter.
        if out_dtype is None and isinstance(x, Tensor) and x.dtype in _TOKEN_TYPES and x.is_contiguous():
            return torch.empty_like(x)
        dtype = torch.float16 if require_tensor(x, "x").dtype == torch.float16 else torch.bfloat16
        return torch.empty_like(x, dtype=out_dtype or dtype, memory_format=torch.contiguous_format)
    if out_dtype not in (None, require_tensor(out, "out").dtype):
        raise TypeError(f"out is {out.dtype}, and out_dtype is {out_dtype}; they must agree")
    return out


class Bank(FixedTypes):
    """One Experts' part in a layer: the ids from `first_expert` on, or those that `expert_map` gives it.

    A `shared` bank has one expert, which every token goes through whatever its routes.
    """

    expert_map: Tensor | None

    def __init__(
        self, experts: Experts, *, first_expert: int = 0, expert_map: Tensor | None = None, shared: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts is a {type(experts).__name__}; it must be a moefuse.Experts")
        self.experts = experts
        self.first_expert = first_expert
        self.shared = shared
        self._keep("expert_map", expert_map)

    def extra_repr(self) -> str:
        if self.shared:
            return "shared=True"
        return f"first_expert={self.first_expert}" if self.expert_map is None else "expert_map=..."


class _Columns(NamedTuple):
    keys: str
    packed: list[Tensor]
    first_experts: list[int]
    expert_maps: list[Tensor | None]
    shared: list[bool]


class Banks(FixedTypes):
    """Up to four banks run as one layer, with one plan and one sum. An id goes to the first bank that holds it."""

    def __init__(self, banks: Iterable[Bank | Experts]) -> None:
        super().__init__()
        for index, bank in enumerate(banks):
            self.add_module(str(index), bank if isinstance(bank, Bank) else Bank(bank))
        if len(self) > 0:  # a rank of a sharded layer may have none
            self.workspace_bytes(0, 1)  # refuses banks that do not belong together

    def __iter__(self) -> Iterator[Bank]:
        return iter(self._modules.values())  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Bank:
        return list(self)[index]

    def _columns(self) -> _Columns:
        keys = []
        packed, first_experts, expert_maps, shared = [], [], [], []
        for bank in self:
            experts = bank.experts
            keys.append(experts._key)
            packed.append(experts.packed)
            first_experts.append(bank.first_expert)
            expert_maps.append(bank.expert_map)
            shared.append(bank.shared)
        return _Columns(",".join(keys), packed, first_experts, expert_maps, shared)

    def _members(self) -> tuple[object, ...]:
        keys, *rest = self._columns()
        return (layouts(str(keys)), *rest)

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """Never shrinks as `tokens` grows."""
        return _native.banks_workspace_bytes(self._members(), tokens, top_k)

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        shared_weights: Tensor | None = None,
        x_scales: Tensor | None = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        workspace: Tensor | None = None,
        scale: float = 1.0,
        add: Tensor | None = None,
        max_sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Tensor:
        """scale * routed experts + shared_weights * shared experts + add, with Experts.forward's arguments.

        `shared_weights` is float32 [T], and 1 by default.
        """
        with on_stream(stream):
            out = output_for(x, out, out_dtype)
            _ops.banks(out, workspace, *self._columns(), x, x_scales, ids, weights, shared_weights, scale, add, max_sms)
            return _ops.without_backward(out, x, weights, shared_weights, add)
