"""What the tests of both hosts share."""

import os
import subprocess
import sys
from typing import NamedTuple

import torch

from hosted import EXPERTS, HIDDEN, TOKENS, TOP_K

ROUTED_SCALE = 2.5
# A host rounds to BF16 again when it scales, or sums over ranks.
HOST_BOUND = 0.005
# The expert that each slot holds after a move. With two ranks, some stay on theirs and some change rank.
MOVED = torch.tensor([7, 6, 2, 1, 0, 4, 3, 5])


class World(NamedTuple):
    rank: int
    size: int
    meeting: str


def compressed_tensors(format, weights, activations):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": weights | activations}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}, "ignore": []}


FLOATS = {"type": "float", "symmetric": True, "dynamic": False}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QUANTIZATION_CONFIGS = {
    "fp8_block": FP8_BLOCKS,
    "fp8_tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8_channel": compressed_tensors(
        "float-quantized", FLOATS | {"num_bits": 8, "strategy": "channel"}, {"strategy": "token", "dynamic": True}
    ),
    "gpt_oss": {"quant_method": "mxfp4"},
    "nvfp4_modelopt": {
        "quantization": {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": []}
    },
    "nvfp4_compressed": compressed_tensors(
        "nvfp4-pack-quantized",
        FLOATS | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16},
        {"dynamic": "local"},
    ),
}


def tokens_and_logits():
    return torch.randn(TOKENS, HIDDEN).bfloat16(), torch.randn(TOKENS, EXPERTS)


def routes(logits):
    """The top softmax scores, normalized."""
    top, ids = logits.topk(TOP_K)
    return ids, top.softmax(dim=1)


def run_on_two_ranks(request, folder, *options):
    """Runs the file's tests whose names end in on_each_rank again, in two processes that form one group."""
    command = [sys.executable, "-m", "pytest", "-xq", request.path, "-k", "on_each_rank", *options]
    command += ["--ranks=2", f"--meeting={folder / 'file'}", *["--record"] * request.config.option.record]
    logs = [folder / f"{rank}.log" for rank in range(2)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                arguments = [*command, f"--rank={rank}", f"--basetemp={folder / str(rank)}"]
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                processes.append(subprocess.Popen(arguments, stdout=output, stderr=output, env=environment))
        assert [process.wait(600) for process in processes] == [0, 0], "\n".join(log.read_text() for log in logs)
    finally:
        for process in processes:
            process.kill()
