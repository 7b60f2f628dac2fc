"""Times a contender's calls without the cost of launching them."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from workloads import Call

Run = Callable[[Tensor, Tensor, Tensor], Tensor]

WARM_UP_ROUNDS = 2
TIMED_ROUNDS = 7


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def measure(run: Run, calls: list[Call]) -> tuple[float, list[Tensor]]:
    """The median microseconds of a call, and each call's output. The last output is from the timed rounds."""
    outputs = [run(*call) for call in calls]

    def one_round() -> None:
        # Dropping outputs lets the calls reuse memory, as a model's layers do.
        for call in calls[:-1]:
            run(*call)
        outputs[-1] = run(*calls[-1])

    time_round = _graph_timer(one_round) if calls[0].x.is_cuda else _host_timer(one_round)
    rounds = [time_round() for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS)]
    return statistics.median(rounds[WARM_UP_ROUNDS:]) / len(calls), outputs


def _graph_timer(work: Callable[[], None]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return replay


def _host_timer(work: Callable[[], None]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6

    return run
