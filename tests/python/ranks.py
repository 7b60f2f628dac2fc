"""Real processes that meet through a file and talk on loopback, and what they run in test_distributed.py."""

import multiprocessing
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from moefuse.distributed import AllReduceMoE, AllToAllMoE

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
PATIENCE = 120


def run_ranks(job, size, backend, device, folder, *arguments):
    """What job(rank, device, *arguments) returned on each rank; None for one that died."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["moefuse.distributed", "pytest"])  # torch is then imported once
    shared = (size, backend, device, folder, job, arguments)
    processes = [context.Process(target=_join_and_run, args=(rank, *shared)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE)
            assert process.exitcode in (0, -signal.SIGKILL)
    finally:
        for process in processes:
            process.kill()
    return [torch.load(path) if (path := folder / f"{rank}.pt").exists() else None for rank in range(size)]


def _join_and_run(rank, size, backend, device, folder, job, arguments):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if device != "cpu":
        torch.cuda.set_device(device)
    # Longer than the test waits, so that no error comes of a timeout.
    timeout = timedelta(seconds=10 * PATIENCE)
    dist.init_process_group(backend, (folder / "meeting").as_uri(), timeout, size, rank)
    torch.save(job(rank, device, *arguments), folder / f"{rank}.pt")
    dist.destroy_process_group()


def run_layers(rank, device, checkpoints, x, token_ids, counts, tensor_parallel):
    x, token_ids = x.to(device), token_ids.to(device)
    own = x.split(counts)[rank], token_ids.split(counts)[rank]
    results = {}
    for family, (folder, index) in checkpoints.items():
        reduced = AllReduceMoE.from_checkpoint(folder, index, device=device, tensor_parallel=tensor_parallel)
        exchanged = AllToAllMoE(reduced.shard)
        results[family] = {
            "part": reduced.shard(x, token_ids).cpu(),
            "reduced": reduced(x, token_ids).cpu(),
            "exchanged": exchanged(*own).cpu(),
            "again": exchanged(*own).cpu(),
        }
        assert exchanged(x[:0], token_ids[:0]).shape == reduced(x[:0], token_ids[:0]).shape == x[:0].shape
    with pytest.raises(ValueError, match="tensor_parallel is 3"):
        AllReduceMoE.from_checkpoint(folder, index, tensor_parallel=3)
    with pytest.raises(ValueError, match=r"x has shape \[3, 8\]"):
        exchanged(x[:3, :8])
    return results


def lose_the_last_rank(rank, device, kind, folder, index, x):
    layer = kind.from_checkpoint(folder, index, device=device)
    layer(x.to(device))
    # A barrier would not do: its last message may still be on the way when its sender dies.
    store = dist.group.WORLD.get_group_store()
    store.set(f"ready {rank}", "")
    store.wait([f"ready {other}" for other in range(dist.get_world_size())])
    if rank == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError) as error:
        layer(x.to(device))
    return str(error.value)
