"""A trained model's perplexity with its experts in each format, beside transformers' own."""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse.transformers
from moefuse_command import COMMAND

PRECISIONS = {
    "bf16": ["bf16"],
    "fp8": ["bf16", "fp8"],
    "nvfp4": ["bf16", "nvfp4"],
    "mxfp4": ["bf16", "fp8", "mxfp8"],
    "nf3": ["bf16"],
}


def log_probabilities(model: Any, ids: Tensor) -> Tensor:
    """Of each token but the first, given those before it."""
    logits: Tensor = model(ids[None, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id, with BF16 experts")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of the text")
    parser.add_argument("--formats", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    folder, device = arguments.model, arguments.device
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    transformers.logging.disable_progress_bar()
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer.encode(arguments.text.read_text())[: arguments.tokens], device=device)

    def own(dtype: torch.dtype) -> Tensor:
        return log_probabilities(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device), ids)

    exact = own(torch.float32)

    def report(name: str, found: Tensor) -> None:
        divergence = kl_div(found, exact, reduction="batchmean", log_target=True)
        print(f"| {name} | {nll_loss(found, ids[1:]).exp():.2f} | {divergence:.4f} |", flush=True)

    print(f"| experts, on {len(ids)} tokens | perplexity | KL divergence from FP32 |\n| --- | --- | --- |")
    report("transformers, FP32", exact)
    report("transformers, BF16", own(torch.bfloat16))
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = folder if format == "bf16" else Path(scratch, format)
            if format != "bf16":
                command = [COMMAND, "quantize", folder, checkpoint, "--format", format]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            for precision in PRECISIONS[format]:
                model = moefuse.transformers.from_pretrained(checkpoint, device=device, precision=precision)
                report(f"moefuse, {format} x {precision}", log_probabilities(model, ids))


if __name__ == "__main__":
    main()
