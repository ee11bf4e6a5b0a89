"""The benchmark's own method of timing, for NumPy and PyTorch.

As a script it prints the seconds of NumPy's product for OUTPUTS INPUTS BATCH, so that it can run
under a Python whose NumPy has another BLAS.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

Call = Callable[[], object]


def copies_for(size: float) -> int:
    """How many copies of some weights it takes to exceed every cache."""
    return min(max(math.ceil(200e6 / size), 2), 1024)


def median(one_round: Call, effort: float) -> float:
    one_round()
    begun = time.perf_counter()
    seconds: list[float] = []
    while len(seconds) < 3 or time.perf_counter() - begun < effort:
        start = time.perf_counter()
        one_round()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def on_cpu(calls: Sequence[Call]) -> float:
    return median(partial(run_all, calls), 0.3) / len(calls)


def on_gpu(calls: Sequence[Call], effort: float = 0.02) -> float:
    """The seconds of one call, in replays of a graph that lasts at least 2 ms."""
    import torch

    def finished(work: Call) -> None:
        work()
        torch.cuda.synchronize()

    def replayed(calls: Sequence[Call], effort: float) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            finished(calls[0])
            graph.capture_begin()
            run_all(calls)
            graph.capture_end()
        return median(partial(finished, graph.replay), effort) / len(calls)

    torch.cuda.synchronize()
    estimate = replayed(calls, 0.0)
    rounds = math.ceil(2e-3 / (estimate * len(calls)))
    return replayed([*calls] * rounds, effort)


def numpy_product(outputs: int, inputs: int, batch: int) -> float:
    import numpy as np

    rng = np.random.default_rng(0)
    weight, x = (rng.standard_normal((rows, inputs), np.float32) for rows in (outputs, batch))
    return on_cpu([partial(np.matmul, x, weight.copy().T) for _ in range(copies_for(weight.nbytes))])


if __name__ == "__main__":
    print(numpy_product(*map(int, sys.argv[1:])))
