"""Times the CPU back end beside PyTorch on the same inputs and threads, at Qwen3-30B-A3B's layer shape.

Needs about 5 GB of memory. Each figure is the best of several rounds, and a round reads every expert once, so the
weights come from memory and not from a cache.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import moefuse

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
FORMATS = ("nvfp4", "mxfp4", "nf3", "fp8", "bf16")
PREFILL_TOKENS = 512
WORST_ERROR = 0.007

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
Call = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class TorchExperts:
    """The loop over experts that transformers runs on a CPU."""

    gate_up: Tensor
    down: Tensor

    @classmethod
    def repeating(cls, gate: Tensor, up: Tensor, down: Tensor, dtype: torch.dtype) -> "TorchExperts":
        return cls(*(matrix.to(dtype).repeat(EXPERTS, 1, 1) for matrix in (torch.cat([gate, up], dim=1), down)))

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        x, weights = x.to(self.down.dtype), weights.to(self.down.dtype)
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            gate, up = functional.linear(x[tokens], self.gate_up[expert]).chunk(2, dim=1)
            rows = functional.linear(functional.silu(gate) * up, self.down[expert])
            out.index_add_(0, tokens, rows * weights[tokens, slots, None])
        return out


def best_seconds(work: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(rounds))


def seconds_per_call(layer: Layer, calls: Sequence[Call], rounds: int) -> float:
    return best_seconds(lambda: [layer(*call) for call in calls], rounds) / len(calls)


def read_bandwidth(matrices: Tensor, rounds: int) -> float:
    """Bytes a second, by the faster of two ways to read a float32 tensor."""
    rows = matrices.flatten(0, 1)
    readers: list[Callable[[], object]] = [rows.sum, partial(torch.mv, rows, torch.ones(rows.shape[1]))]
    return rows.nbytes / min(best_seconds(reader, rounds) for reader in readers)


def call_for(ids: Tensor) -> Call:
    return torch.randn(len(ids), HIDDEN).bfloat16(), ids, torch.randn(ids.shape).softmax(dim=1)


def checked_layer(matrices: Sequence[Tensor], format_name: str, call: Call, threads: int) -> tuple[Layer, int]:
    """A bank of copies of one expert, held to PyTorch's float32 result, and the bytes of each copy."""
    gate, up, down = (moefuse.quantize(matrix, format_name) for matrix in matrices)
    one = moefuse.Experts(gate, up, down, precision="bf16")
    config = moefuse.ExpertsConfig(format_name, EXPERTS, HIDDEN, INTERMEDIATE, precision="bf16")
    experts = moefuse.Experts.from_config(config, packed=one.packed.repeat(EXPERTS, 1))
    workspace = torch.zeros(experts.workspace_bytes(PREFILL_TOKENS, TOP_K), dtype=torch.uint8)
    layer = partial(experts, workspace=workspace, max_sms=threads)

    x, ids, weights = call
    exact = TorchExperts(torch.cat([moefuse.dequantize(gate), moefuse.dequantize(up)], dim=1), moefuse.dequantize(down))
    expected = exact(x, torch.zeros_like(ids), weights)
    if not (error := float((layer(*call) - expected).norm() / expected.norm())) <= WORST_ERROR:
        raise SystemExit(f"{format_name} is off by {error:.4f}, and the bound is {WORST_ERROR}")
    return layer, one.packed.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    gate, up, down = (torch.randn(1, rows, cols) / cols**0.5 for rows, cols in shapes)
    decode = [call_for(ids) for ids in torch.randperm(EXPERTS).view(-1, 1, TOP_K)]
    prefill = [call_for(torch.rand(PREFILL_TOKENS, EXPERTS).topk(TOP_K).indices)]

    torch_decode = seconds_per_call(TorchExperts.repeating(gate, up, down, torch.bfloat16), decode, args.rounds)
    float32 = TorchExperts.repeating(gate, up, down, torch.float32)
    torch_prefill = seconds_per_call(float32, prefill, args.rounds)
    bandwidth = read_bandwidth(float32.gate_up, args.rounds)
    del float32

    print(f"{torch.backends.cpu.get_cpu_capability()}, {args.threads} threads, reading at {bandwidth / 1e9:.1f} GB/s")
    print(
        f"PyTorch: 1 token in BF16 {torch_decode * 1e3:.2f} ms, {PREFILL_TOKENS} in FP32 {torch_prefill * 1e3:.0f} ms"
    )
    print(f"format  1 token, ms  speed-up  of bandwidth  {PREFILL_TOKENS} tokens, ms  speed-up")
    for format_name in args.formats:
        layer, expert_bytes = checked_layer((gate, up, down), format_name, decode[0], args.threads)
        one = seconds_per_call(layer, decode, 3 * args.rounds)
        many = seconds_per_call(layer, prefill, args.rounds)
        print(
            f"{format_name:6}  {one * 1e3:11.2f}  {torch_decode / one:8.2f}  "
            f"{TOP_K * expert_bytes / one / bandwidth:12.0%}  {many * 1e3:14.0f}  {torch_prefill / many:8.2f}"
        )


if __name__ == "__main__":
    main()
