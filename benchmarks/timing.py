"""How GPU work is timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

COLD_BYTES = 200e6  # four times an H100's L2


def copies(bytes_read: float) -> int:
    """How many sets of inputs to go through, so that none is still in L2 when its turn comes again."""
    return min(64, int(COLD_BYTES // bytes_read) + 1)


def gpu_seconds(run: Callable[..., Any], inputs: Sequence[Sequence[Any]], repeats: int = 5) -> float:
    """The median time of `run(*each)`, from replays of one CUDA graph that goes through all the inputs."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def elapsed(work: Callable[[], Any]) -> float:
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    run(*inputs[0])
    rounds = max(1, min(64, int(4e-3 / elapsed(lambda: run(*inputs[0])))) // len(inputs))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        run(*inputs[0])
        stream.synchronize()
        graph.capture_begin()
        for each in [*inputs] * rounds:
            run(*each)
        graph.capture_end()
    time.sleep(0.1)  # so that one measurement's heat does not lower the next one's clock
    times = []
    for _ in range(repeats):
        graph.replay()  # the GPU is then busy while the timed replay is launched
        times.append(elapsed(graph.replay))
    return statistics.median(times) / (rounds * len(inputs))


def wall_seconds(run: Callable[[], Any], repeats: int = 5) -> float:
    """The median time of a call that waits for its own result, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def eager_seconds(run: Callable[[], Any], calls: int = 10) -> float:
    """Calls in a row, with no graph, so that the host counts wherever the GPU waits for it."""

    def several() -> None:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()

    return wall_seconds(several, 3) / calls


def backward_seconds(out: torch.Tensor, inputs: list[torch.Tensor]) -> float:
    grad = torch.randn_like(out)
    return eager_seconds(lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True))


def randn(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)
