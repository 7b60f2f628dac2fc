"""Small checkpoints for the serving plugins, and a record of the calls that the hosts make with them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch

import moefuse
from support import Weights, assert_within_contract, swiglu

RECORD = Path(__file__).with_name("host_calls.json")
EXPERTS, HIDDEN, WIDTH, TOP_K, TOKENS = 8, 256, 256, 2, 48
FP8_BOUND = 0.048


def gpt_oss_activation(g, u):
    g = g.clamp(max=7)
    return g * torch.sigmoid(1.702 * g) * (u.clamp(-7, 7) + 1)


def fuse(gate, up, interleaved):
    return torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1, 2)


@dataclass
class Source:
    """The experts that a checkpoint holds."""

    weights: Weights
    biases: dict = field(default_factory=dict)

    @classmethod
    def random(cls, layout, experts=EXPERTS):
        format = {"gpt_oss": "mxfp4"}.get(layout, layout.split("_")[0])
        block = {"block": (1, 0)} if layout in ("fp8_channel", "fp8_tensor") else {}
        gain = 6 if layout == "gpt_oss" else 1  # reaches the clamp
        weights = Weights.random("cpu", format, experts=experts, hidden=HIDDEN, width=WIDTH, gain=gain, **block)
        if layout == "fp8_tensor":
            for matrix in weights:
                matrix.scales.copy_(matrix.scales[:, :1].clone())
        sizes = {"gate_bias": WIDTH, "up_bias": WIDTH, "down_bias": HIDDEN} if layout == "gpt_oss" else {}
        return cls(weights, {name: torch.randn(experts, size).bfloat16() for name, size in sizes.items()})

    def reference(self, x, ids, weights):
        activation = gpt_oss_activation if self.biases else swiglu
        return self.weights.reference(x.cpu(), ids.cpu(), weights.cpu(), activation=activation, **self.biases)

    def check(self, found, x, ids, weights, bound=0.0035):
        bound = FP8_BOUND if self.weights.up.format == "fp8" else bound
        assert_within_contract(found.cpu(), self.reference(x, ids, weights), bound)

    def tensors(self, layout):
        """Under the names that published checkpoints of this layout give them, from the expert's number on."""
        for projection, matrices in zip(("gate_proj", "up_proj", "down_proj"), self.weights, strict=True):
            for expert in range(len(matrices)):
                for part, tensor in _parts(layout, matrices[expert]).items():
                    yield f"{expert}.{projection}.{part}", tensor

    def stacked_tensors(self):
        """gpt-oss's, by the parameter that takes them."""
        gate, up, down = self.weights
        return {
            "w13_weight": fuse(gate.data, up.data, True),
            "w13_weight_scale": fuse(gate.scales.view(torch.uint8), up.scales.view(torch.uint8), True),
            "w13_bias": fuse(self.biases["gate_bias"], self.biases["up_bias"], True),
            "w2_weight": down.data,
            "w2_weight_scale": down.scales.view(torch.uint8),
            "w2_bias": self.biases["down_bias"],
        }


def _parts(layout, q):
    data, scales = q.data[0], None if q.scales is None else q.scales[0]
    calibrated = torch.tensor(0.01)
    match layout:
        case "bf16":
            return {"weight": data}
        case "fp8_block":
            return {"weight": data, "weight_scale_inv": scales}
        case "fp8_channel":
            return {"weight": data, "weight_scale": scales}
        case "fp8_tensor":
            return {"weight": data, "weight_scale": scales[0, 0], "input_scale": calibrated}
        case "mxfp4":
            return {"weight": data, "weight_scale": scales.view(torch.float8_e8m0fnu)}
        case "nvfp4_modelopt":
            return {
                "weight": data,
                "weight_scale": scales,
                "weight_scale_2": q.global_scale[0],
                "input_scale": calibrated,
            }
        case "nvfp4_compressed":
            global_scales = {"weight_global_scale": 1 / q.global_scale, "input_global_scale": 1 / calibrated[None]}
            return {"weight_packed": data, "weight_scale": scales} | global_scales


def describe_tensors(tensors):
    """Type, shape, strides, offset, and the first of `tensors` that has the same storage."""
    owners = {}
    return {
        name: [
            str(tensor.dtype).removeprefix("torch."),
            list(tensor.shape),
            list(tensor.stride()),
            tensor.storage_offset(),
            owners.setdefault(tensor.untyped_storage().data_ptr() or name, name),
        ]
        for name, tensor in tensors.items()
    }


def allocate_tensors(described, device):
    """The reverse of describe_tensors. Floats start as NaN."""
    sizes = {}
    for _, shape, strides, offset, owner in described.values():
        span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        sizes[owner] = max(sizes.get(owner, 0), 8 * span)  # enough for any type
    storages = {owner: torch.full((size,), 255, dtype=torch.uint8, device=device) for owner, size in sizes.items()}
    return {
        name: storages[owner].view(getattr(torch, dtype)).as_strided(shape, strides, offset)
        for name, (dtype, shape, strides, offset, owner) in described.items()
    }


class Recorder:
    """Sees the calls that reach a bank, and checks the latest against RECORD."""

    def __init__(self, monkeypatch, update):
        self.update = update
        self.calls = []
        monkeypatch.setattr(moefuse.Experts, "forward", self._watch("forward", "x", "ids", "weights"))
        monkeypatch.setattr(moefuse.Experts, "forward_grouped", self._watch("forward_grouped", "x", "counts"))

    def _watch(self, entry, *names):
        function = getattr(moefuse.Experts, entry)

        def call(bank, *arguments, **keywords):
            self.calls.append((entry, dict(zip(names, arguments, strict=True)) | keywords))
            return function(bank, *arguments, **keywords)

        return call

    def keep(self, name, layout, parameters, options):
        entry, arguments = self.calls[-1]
        tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
        found = {
            "layout": layout,
            "parameters": parameters,
            "activation": [str(value) for value in vars(options.activation).values()],
            "interleaved": options.interleaved,
            "entry": entry,
            "tensors": describe_tensors(tensors),
            "numbers": {key: value for key, value in arguments.items() if isinstance(value, float)},
        }
        record = json.loads(RECORD.read_text())
        if self.update:
            lines = (f"{json.dumps(key)}: {json.dumps(call)}" for key, call in sorted((record | {name: found}).items()))
            RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        else:
            assert found == record.get(name), "the host's call has changed; pass --record to keep the new one"
