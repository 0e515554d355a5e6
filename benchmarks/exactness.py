"""What exact sums cost in a whole step, phase by phase."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import samebits
from benchmarks.result import Result

# The kernels that zero, fill and convert `ExactSum`s. `_add_outer` is also the product that any LoRA gradient needs.
EXACT = {"_add", "_value", "_add_terms", "_deposit", "_add_outer"}
ZEROING = "FillFunctor<long>"

Timer = Callable[[str, Callable[[], Any]], Any]


def _report(what: str, step: Callable[[Timer], None]) -> Iterator[Result]:
    seconds = Counter[str]()

    def timed(phase: str, work: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), work()
        torch.cuda.synchronize()
        seconds[phase] = time.perf_counter() - start
        return result

    step(timed)
    step(timed)
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        step(lambda phase, work: work())
        torch.cuda.synchronize()
    exact = busy_until = 0.0
    kernels = [each for each in profiled.events() if each.device_type == DeviceType.CUDA]
    for kernel in sorted(kernels, key=lambda each: each.time_range.start):
        # A kernel starts early, and waits for the one before it.
        start, busy_until = max(busy_until, kernel.time_range.start), max(busy_until, kernel.time_range.end)
        exact += (busy_until - start) / 1e6 if kernel.name in EXACT or ZEROING in kernel.name else 0
    yield from (Result(f"{what}, {phase}", each) for phase, each in seconds.items())
    yield Result(f"{what}, exact sums: {exact / seconds.total():.1%}", exact)


def sliced(family: str) -> Iterator[Result]:
    model = samebits.load(name := f"slice-{family}")
    trainer, engine = samebits.Trainer(model), samebits.Engine(model, cache_tokens=1 << 16, max_running=32)
    examples = list(map(samebits.Example, torch.randint(model.vocab_size, (4, 8193))))
    prompts = torch.randint(model.vocab_size, (4, 896)).tolist()

    def sft(timed: Timer) -> None:
        timed("gradients", lambda: trainer.forward_backward(examples))
        timed("update", trainer.step)

    def grpo(timed: Timer) -> None:
        sampling = samebits.Sampling(max_tokens=128, n=8, ignore_eos=True)
        rollouts = timed("rollouts", lambda: engine.generate(prompts, sampling, progress=False))
        sampled = [samebits.Example.from_rollouts(each, each.index - 3.5) for each in rollouts]
        timed("gradients", lambda: trainer.forward_backward(sampled, "grpo"))
        timed("update", trainer.step)

    yield from _report(f"{name}, SFT", sft)
    yield from _report(f"{name}, GRPO", grpo)
