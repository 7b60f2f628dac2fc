"""The shapes, formats and routings that the benchmarks run, and the least time in which an H100 could run them."""

import re
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """One GPU's part of a layer. It holds the first `local` of the `experts`."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    expert_parallel: int = 1

    @property
    def local(self) -> int:
        return -(-self.experts // self.expert_parallel)


MODELS = {
    "dsv3": Shape(7168, 2048, 256, 8),
    "dsv4flash": Shape(4096, 2048, 256, 6),
    "dsv4pro": Shape(7168, 3072, 384, 6),
    "glm45": Shape(5120, 1536, 160, 8),
    "glm45air": Shape(4096, 1408, 128, 8),
    "glm5": Shape(6144, 2048, 256, 8),
    "gptoss120b": Shape(2880, 2880, 128, 4),
    "gptoss20b": Shape(2880, 2880, 32, 4),
    "kimi-k2": Shape(7168, 2048, 384, 8),
    "kimi-k3": Shape(3584, 3072, 896, 16),
    "llama4-scout": Shape(5120, 8192, 16, 1),
    "minimax-m2": Shape(3072, 1536, 256, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "olmoe": Shape(2048, 1024, 64, 8),
    "qwen3-235b": Shape(4096, 1536, 128, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "qwen3-next": Shape(2048, 512, 512, 10),
}

# "hybrid" is a quarter of the experts in NVFP4 and the rest in NF3.
BITS = {"bf16": 16, "f16": 16, "fp8": 8, "nvfp4": 4.5, "mxfp4": 4.25, "nf3": 3.25, "hybrid": 3.5625}

STANDARD_TOKENS = [1, 8, 32, 128, 512, 2048, 8192]
STANDARD_SHAPES = {
    ("bf16", "bf16"): ["olmoe", "qwen3-30b"],
    ("fp8", "fp8"): ["dsv3-ep8", "dsv3-tp8", "qwen3-30b"],
    ("mxfp4", "bf16"): ["dsv4flash-tp4", "dsv4pro-ep8", "gptoss120b"],
    ("mxfp4", "fp8"): ["dsv4flash-tp4", "dsv4pro-ep8", "gptoss120b"],
    ("nf3", "bf16"): ["dsv4pro-ep8", "glm5-tp4", "qwen3-30b"],
    ("nvfp4", "bf16"): ["dsv4pro-ep8", "glm5-tp4", "qwen3-30b"],
}
ROUTINGS = ["uniform", "zipf", "hot"]


def parse_shape(name: str) -> Shape:
    """From a model or HxIxExk, followed by any of -tpN and -epN."""
    match = re.fullmatch(r"(.+?)(?:-tp([1-9]\d*))?(?:-ep([1-9]\d*))?", name)
    if match and match[1] in MODELS:
        whole = MODELS[match[1]]
    elif match and (sizes := re.fullmatch(r"(\d+)x(\d+)x(\d+)x(\d+)", match[1])):
        whole = Shape(*map(int, sizes.groups()))
    else:
        raise ValueError(f"shape is {name!r}; it must be MODEL[-tpN][-epN], with HxIxExk or one of {', '.join(MODELS)}")
    # The widest shard of an uneven split, which falls on groups of 32.
    width = -(-whole.intermediate // (32 * int(match[2] or 1))) * 32
    return replace(whole, intermediate=width, expert_parallel=int(match[3] or 1))


class Call(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


def make_calls(shape: Shape, tokens: int, routing: str, dtype: torch.dtype, device: str) -> list[Call]:
    """Each has tokens and routes of its own, as consecutive layers would, so that weights do not stay in the cache."""
    calls = []
    for index in range(16 if tokens <= 512 else 4):
        generator = torch.Generator(device).manual_seed(1000 * tokens + index)
        x = torch.randn(tokens, shape.hidden, generator=generator, device=device)
        logits = torch.randn(tokens, shape.experts, generator=generator, device=device)
        ids = _preferences(logits, routing).topk(shape.top_k).indices
        calls.append(Call(x.to(dtype), ids.int(), logits.gather(1, ids).softmax(1)))
    return calls


def _preferences(logits: Tensor, routing: str) -> Tensor:
    """The popular experts come first, so they are local."""
    rank = torch.arange(1, logits.shape[1] + 1, device=logits.device)
    if routing == "zipf":
        # Adding Gumbel noise to log-probabilities makes the top k a draw without replacement.
        gumbel: Tensor = -torch.log(-torch.special.log_ndtr(logits))
        return gumbel - rank.log()
    return logits.masked_fill(rank == 1, torch.inf) if routing == "hot" else logits


def count_work(shape: Shape, format: str, calls: list[Call]) -> tuple[int, int]:
    """A call's mean bytes (the weights of experts in use, input and output) and FLOPs."""
    local_ids = [call.ids[call.ids < shape.local] for call in calls]
    expert_weights = 3 * shape.hidden * shape.intermediate
    weight_bytes = statistics.mean(len(ids.unique()) for ids in local_ids) * expert_weights * BITS[format] / 8
    flops = 2 * expert_weights * statistics.mean(len(ids) for ids in local_ids)
    return round(weight_bytes + 2 * calls[0].x.nbytes), round(flops)


def h100_floor_us(precision: str, bytes: int, flops: int) -> float:
    """At an H100's measured peaks: 1.5 us for a launch, 3.2 TB/s, and 1500 TFLOP/s in FP8 or 830 in 16 bits."""
    return max(1.5 + bytes / 3.2e6, flops / (1500e6 if precision == "fp8" else 830e6))
