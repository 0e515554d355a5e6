"""Idle steps of many shapes, so that later ones find their kernels compiled and their graphs captured."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from samebits.engine.forward import MIXED_ROWS, SHORTEST_CONTEXT, Forward, Mode, Run, Shape
from samebits.engine.request import Request
from samebits.engine.sampler import complete_step
from samebits.engine.sampling import Sampling
from samebits.engine.scheduler import Scheduler
from samebits.engine.speculation import Speculation
from samebits.layers.batch import Batch

_SETTINGS = Sampling(), Sampling(top_p=0.9, top_logprobs=5, presence_penalty=1, min_tokens=1)


def warm_up(
    forward: Forward, network: Callable[[Batch], Sequence[Tensor]], scheduler: Scheduler, speculation: Speculation
) -> None:
    model, drawn, running = forward.model, set(), Shape.graphed(scheduler.max_running, 1).rows

    def requests(sampling: Sampling, count: int) -> list[Request]:
        return [Request(model, [0], sampling, 0, 0, 0, None, lambda item: None) for _ in range(count)]

    # One version stands for all. The checkpoint's own weights have other kernels and graphs.
    versions = [None, *(model.version_of(name) for name in list(model.adapters)[:1])]
    for runs, shape in _steps(forward, scheduler, speculation.most_rows(scheduler.max_running)):
        decodes = len(runs[0].span) == 1
        for version in versions:
            adapted = [run._replace(version=version) for run in runs]
            features, rows = forward("model", network, adapted, shape._replace(adapted=int(version is not None)))
            if decodes and (len(runs), version) not in drawn:
                drawn.add((len(runs), version))
                for sampling in _SETTINGS:
                    work = [(request, range(1)) for request in requests(sampling, len(runs))]
                    complete_step(model.head, features[0], rows, work)
        if speculation.drafter is not None:
            drafting = requests(_SETTINGS[0], len(runs)) if decodes and len(runs) <= running else []
            speculation.drafter.warm_up(forward, runs, features, shape, drafting)
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)


def _steps(forward: Forward, scheduler: Scheduler, decoded: int) -> Iterator[tuple[list[Run], Shape]]:
    """The largest come first, so that the others fit in the memory that those took."""
    longest = min(forward.model.max_length, forward.pool.tokens)
    if forward.model.device.type == "cpu":  # nothing is compiled
        yield [forward.idle()], Shape(Mode.EAGER, 1, SHORTEST_CONTEXT)
        return
    contexts = sorted({Shape.graphed(1, min(longest, SHORTEST_CONTEXT << i)).context for i in range(20)}, reverse=True)
    most = min(scheduler.max_batch_tokens, longest)
    powers = [1 << i for i in range(1, most.bit_length() + 1)]
    between = [rows for power in powers for rows in (power + 1, power * 3 // 2)]
    for stop in (*(min(longest, context) for context in contexts), 0):
        for rows in sorted({min(most, rows) for rows in powers + between * (stop == 0)}, reverse=True):
            yield [forward.idle(range(max(0, stop - rows), max(rows, stop)))], Shape(Mode.EAGER, rows, max(rows, stop))
    mixed = range(2, min(scheduler.max_batch_tokens, MIXED_ROWS) + 1)
    sizes = {Shape.graphed(rows, 1, mode=Mode.MIXED).rows for rows in mixed}
    for rows in sorted(sizes, reverse=True) if forward.graphs.used else ():
        for shape in filter(forward.mixes, (Shape(Mode.MIXED, rows, context) for context in contexts)):
            yield [forward.idle(range(2))], shape
    mode = Mode.DECODE if forward.graphs.used else Mode.EAGER
    for rows in sorted({Shape.graphed(rows, 1).rows for rows in range(1, decoded + 1)}, reverse=True):
        for context in contexts:
            yield [forward.idle()] * rows, Shape(mode, rows, context)
