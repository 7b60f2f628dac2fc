"""What a user of Qwen3-30B-A3B's shapes sees: host time per call, loading, and tokens per second in transformers."""

import argparse
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

import moefuse
import moefuse.transformers
from moefuse_command import COMMAND
from workloads import BITS, MODELS, make_calls

SHAPE = MODELS["qwen3-30b"]
MIB = 2**20


def random_model(device: str, layers: int, vocabulary: int = 151936) -> Any:
    config = Qwen3MoeConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=SHAPE.hidden,
        moe_intermediate_size=SHAPE.intermediate,
        num_experts=SHAPE.experts,
        num_experts_per_tok=SHAPE.top_k,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    config.head_dim = 128
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        ).eval()


def seconds(work: Callable[[], object], rounds: int, *, wait: bool = True) -> float:
    """The median, after a round that is not timed. Without `wait`, what the GPU has yet to do is left out."""

    def synchronize() -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    times = []
    for _ in range(1 + rounds):
        synchronize()
        start = time.perf_counter()
        work()
        if wait:
            synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def report_host_time(folder: Path, device: str) -> None:
    layer = moefuse.MoE.from_checkpoint(folder, 0, device=device)
    experts = layer.banks[0].experts
    x, ids, weights = make_calls(SHAPE, 1, "uniform", torch.bfloat16, device)[0]
    out, workspace = torch.empty_like(x), x.new_empty(experts.workspace_bytes(1, SHAPE.top_k), dtype=torch.uint8)
    calls = {
        "experts(x, ids, weights)": lambda: experts(x, ids, weights),
        "the same, given out and workspace": lambda: experts(x, ids, weights, out=out, workspace=workspace),
        "layer(x)": lambda: layer(x),
    }
    for name, call in calls.items():
        print(f"host time, {name}: {host_us(call):.1f} us")


def host_us(call: Callable[[], object]) -> float:
    count = 100  # few enough launches for the driver's queue to hold

    def burst() -> None:
        for _ in range(count):
            call()

    return seconds(burst, 15, wait=False) / count * 1e6


def memory_in_use(device: str) -> int:
    """As the system sees it, so that no allocator is left out. Mapped files are the page cache's, and do not count."""
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def peak_memory(work: Callable[[], object], device: str) -> int:
    """Above what was in use before, sampled every millisecond."""
    torch.cuda.empty_cache()
    samples = [memory_in_use(device)]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1e-3):
            samples.append(memory_in_use(device))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0]


def report_loading(folder: Path, device: str) -> None:
    def load() -> moefuse.MoE:
        return moefuse.MoE.from_checkpoint(folder, 0, device=device)

    resident = sum(tensor.nbytes for tensor in load().buffers())
    stored = 3 * SHAPE.experts * SHAPE.hidden * SHAPE.intermediate * BITS[folder.name] / 8
    print(
        f"load and pack, {folder.name}: {stored / seconds(load, 3) / 1e9:.2f} GB/s; {stored / MIB:.0f} MiB stored, "
        f"{resident / MIB:.0f} MiB resident, {(peak_memory(load, device) - resident) / MIB:.0f} MiB of temporaries"
    )


def report_tokens_per_second(model: Any, name: str, arguments: argparse.Namespace) -> None:
    def random_ids(*shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(model.config.vocab_size, shape, generator=generator).to(model.device)

    def prefill_rate(tokens: int) -> float:
        prompt = random_ids(1, tokens)
        return tokens / seconds(lambda: model(prompt, use_cache=False, logits_to_keep=1), 3)

    def decode_rate(batch: int) -> float:
        cache, step = StaticCache(model.config, max_cache_len=256), random_ids(batch, 1)
        model(random_ids(batch, 128), past_key_values=cache, logits_to_keep=1)
        if not arguments.graphs:
            return batch / seconds(lambda: model(step, past_key_values=cache), 12)
        model(step, past_key_values=cache)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model(step, past_key_values=cache)
        return batch / seconds(graph.replay, 12)

    for tokens in arguments.prefill:
        print(f"{name}, prefill of {tokens}: {prefill_rate(tokens):.0f} tokens/s")
    for batch in arguments.decode:
        mode = "CUDA graph" if arguments.graphs else "eager"
        print(f"{name}, decode at batch {batch}, {mode}: {decode_rate(batch):.1f} tokens/s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["layer", "model"], default=["layer", "model"])
    parser.add_argument("--layers", type=int, default=48, help="of the whole model; 48 take 61 GB")
    parser.add_argument("--prefill", nargs="*", type=int, default=[512, 4096], metavar="TOKENS")
    parser.add_argument("--decode", nargs="*", type=int, default=[1, 32], metavar="BATCH")
    parser.add_argument("--graphs", action="store_true", help="replay each decode step from a CUDA graph")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    transformers.logging.disable_progress_bar()

    if "layer" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            plain, quantized = Path(folder, "bf16"), Path(folder, "nvfp4")
            random_model(device, layers=1, vocabulary=8).save_pretrained(plain)
            subprocess.run(
                [COMMAND, "quantize", plain, quantized, "--format", "nvfp4"], check=True, stdout=subprocess.DEVNULL
            )
            report_loading(plain, device)
            report_loading(quantized, device)
            if device == "cuda":  # on the CPU the host does the work itself
                report_host_time(quantized, device)
    if "model" in arguments.parts:
        model = random_model(device, arguments.layers)
        report_tokens_per_second(model, "grouped_mm", arguments)
        moefuse.transformers.prepare(model, keep_weights=False)
        report_tokens_per_second(model, "moefuse", arguments)


if __name__ == "__main__":
    main()
