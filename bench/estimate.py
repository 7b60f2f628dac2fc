"""Estimates one DeepSeek-V3 layer's time under expert parallelism, from `moefuse bench --json` lines on stdin.

With R ranks of T tokens, one rank's experts see what `--shape 7168x2048x256x(256/R)x8 --tokens R*T` gives them.
"""

import argparse
import json
import sys

HIDDEN, EXPERTS, TOP_K, GPUS_PER_NODE = 7168, 256, 8, 8
ROUTE_BYTES = 2 * HIDDEN + 2 * HIDDEN  # a BF16 row out, and one back


def transfer_us(ranks: int, tokens: int, nvlink: float, network: float) -> float:
    """A message for each route, to uniformly chosen ranks. The two kinds of link work at the same time."""
    per_rank = tokens * TOP_K * ROUTE_BYTES / ranks
    near = min(ranks, GPUS_PER_NODE)
    return max((near - 1) * per_rank / nvlink, (ranks - near) * per_rank / network) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvlink", type=float, default=160, help="GB/s from one GPU to those of its node")
    parser.add_argument("--network", type=float, default=50, help="GB/s from one GPU to other nodes")
    options = parser.parse_args()

    print("| EP | Tokens a rank | Format | Compute us (measured) | Transfer us (estimated) | Sum us |")
    print("|---|---|---|---|---|---|")
    for cell in map(json.loads, sys.stdin):
        ranks = EXPERTS // int(cell["shape"].split("x")[3])
        tokens = cell["tokens"] // ranks
        compute, transfer = cell["us"], transfer_us(ranks, tokens, options.nvlink, options.network)
        print(f"| {ranks} | {tokens} | {cell['format']} | {compute:.0f} | {transfer:.0f} | {compute + transfer:.0f} |")


if __name__ == "__main__":
    main()
