"""Replays the calls recorded from vLLM and SGLang (tests/hosts) on each device, with neither installed."""

import json
import sys

import pytest
import torch

import moefuse
from hosted import RECORD, Source, allocate_tensors, fuse
from moefuse.serving import register_sglang, register_vllm
from moefuse.serving._hosted import HostedExperts, LayerOptions

CALLS = json.loads(RECORD.read_text())


class Replay:
    """A layer with the host's parameters, and tensors with the types, strides and aliasing of its call."""

    def __init__(self, call, device):
        self.call = call
        self.layer = torch.nn.Module()
        for name, tensor in allocate_tensors(call["parameters"], device).items():
            self.layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        kind, *numbers = call["activation"]
        activation = moefuse.Activation(kind, *map(float, numbers))
        self.hosted = HostedExperts(self.layer, LayerOptions(activation, torch.bfloat16, call["interleaved"]))
        self.experts = self.hosted.config.experts
        self.tensors = allocate_tensors(call["tensors"], device)

    def load(self):
        source = Source.random(self.call["layout"], self.experts)
        self.hosted.open()
        for name, parameter in self.layer.named_parameters():
            if (value := self._value(source, name)) is None:
                continue
            if value.dim() == 3 and parameter.dim() < 3:  # one scale for each matrix
                value = value[:, :: self.hosted.config.hidden]
            if value.element_size() == parameter.element_size():
                value = value.view(parameter.dtype)
            parameter.copy_(value.reshape(parameter.shape).to(parameter.dtype))
        self.hosted.pack()
        return source

    def _value(self, source, name):
        prefix, suffix = name.split("_", 1)
        parts = []
        for projection in ("gate", "up") if prefix == "w13" else ("down",):
            q = getattr(source.weights, projection)
            values = {"weight": q.data, "weight_packed": q.data, "weight_scale": q.scales, "weight_scale_inv": q.scales}
            if q.format == "mxfp4":
                values |= dict.fromkeys(("weight_scale", "weight_scale_inv"), q.scales.view(torch.float8_e8m0fnu))
            if q.format == "nvfp4":
                scale = q.global_scale[:, None]
                values |= {"weight_scale_2": scale, "weight_global_scale": 1 / scale}
            parts.append(source.biases[f"{projection}_bias"] if suffix.endswith("bias") else values.get(suffix))
        return parts[0] if parts[0] is None or len(parts) == 1 else fuse(*parts, self.call["interleaved"])

    def draw_inputs(self):
        tensors = self.tensors
        tensors["x"].normal_()
        if "counts" in tensors:
            tensors["counts"].random_(tensors["x"].shape[1] // 2, tensors["x"].shape[1])
            return
        ids = len(tensors["expert_map"]) if "expert_map" in tensors else self.experts
        tensors["ids"].random_(-1, ids)
        tensors["weights"].uniform_(0.2, 1)
        if "expert_map" in tensors:
            tensors["expert_map"].copy_((torch.arange(ids) - ids + self.experts).clamp(min=-1))

    def run(self):
        return getattr(self.hosted.bank, self.call["entry"])(**self.tensors, **self.call["numbers"])

    def check(self, found, source, slots):
        """`slots` gives the expert that each row of the bank holds."""
        tensors = {name: tensor.cpu() for name, tensor in self.tensors.items()}
        x, found = tensors["x"], found.cpu()
        if "counts" in tensors:
            live = torch.arange(x.shape[1]) < tensors["counts"][:, None]
            ids = live.nonzero()[:, :1]
            x, found, weights = x[live], found[live], torch.ones(ids.shape)
        else:
            ids, weights = tensors["ids"].long(), tensors["weights"] * self.call["numbers"].get("scale", 1)
            if "expert_map" in tensors:
                ids = tensors["expert_map"][ids].where(ids >= 0, -1)
        source.check(found, x, slots[ids].where(ids >= 0, -1), weights)


def captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()

    def replay():
        graph.replay()
        return out

    return replay


@pytest.mark.parametrize("name", CALLS)
def test_a_call_survives_a_reload_and_an_expert_move(name, device):
    """On a GPU, from one captured graph."""
    replay = Replay(CALLS[name], device)
    source = replay.load()
    replay.draw_inputs()
    run = replay.run if device == "cpu" else captured(replay.run)
    packed, slots = replay.layer.moefuse_packed, torch.arange(replay.experts)
    address = packed.data_ptr()
    replay.check(run(), source, slots)

    source = replay.load()
    replay.draw_inputs()
    replay.check(run(), source, slots)

    packed.copy_(packed.roll(1, dims=0))
    replay.check(run(), source, slots.roll(1))
    assert replay.layer.moefuse_packed.data_ptr() == address


@pytest.mark.parametrize("variable", ["VLLM_PLUGINS", "SGLANG_PLUGINS"])
def test_a_plugin_does_nothing_until_it_is_named(variable, monkeypatch):
    register = register_vllm if variable == "VLLM_PLUGINS" else register_sglang
    monkeypatch.setitem(sys.modules, variable.removesuffix("_PLUGINS").lower(), None)
    monkeypatch.setenv(variable, "another")
    register()
    monkeypatch.setenv(variable, "another, moefuse")
    with pytest.raises(ModuleNotFoundError):
        register()
