"""Runs one layer of a checkpoint with its experts spread over several processes.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 examples/expert_parallel.py Qwen/Qwen3-30B-A3B --layer 3
"""

import argparse
import os

import torch
import torch.distributed as dist

from moefuse.distributed import AllToAllMoE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder or a hub id")
    parser.add_argument("--layer", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=64, help="for each rank")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank = dist.get_rank()

    layer = AllToAllMoE.from_checkpoint(options.checkpoint, options.layer, device=options.device)
    torch.manual_seed(rank)
    x = torch.randn(options.tokens, layer.shard.hidden, dtype=torch.bfloat16, device=options.device)
    y = layer(x)
    print(
        f"rank {rank} holds {layer.holders[rank].sum()} experts; its output has norm {y.float().norm():.3f}\n", end=""
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
