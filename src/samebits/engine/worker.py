"""One rank's step, and all that it keeps from one step to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from samebits.engine.drafters import Drafter, HostDrafter, Passed
from samebits.engine.forward import Forward, Mode, Run, Shape
from samebits.engine.lookahead import Ahead
from samebits.engine.pool import Pool
from samebits.engine.request import Request
from samebits.engine.sampler import complete_step
from samebits.engine.scheduler import Scheduler, Work
from samebits.engine.sizing import Sizing
from samebits.engine.speculation import Speculation
from samebits.engine.warming import warm_up
from samebits.layers.batch import Batch, page_size
from samebits.models import Model
from samebits.models.checks import batch_tokens, check_count
from samebits.models.taps import tapped
from samebits.ops.backend import exact_settings


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    cache_tokens: int
    cache_bytes: int
    pages: int
    pages_in_use: int
    steps: int
    preemptions: int
    graph_captures: int
    graph_replays: int
    prompt_tokens: int  # of the requests that have been admitted
    generated_tokens: int
    prefix_queries: int  # prompt tokens that were looked up in the prefix cache
    prefix_hits: int  # and found
    drafts: int  # that were verified
    drafted_tokens: int
    accepted_tokens: int

    @property
    def accept_length(self) -> float:
        """The mean number of tokens that a request gets from a step that verifies its draft."""
        return 1 + self.accepted_tokens / max(1, self.drafts)


class Worker:
    """A step is `plan`, then `run`. What it does follows from the requests and their order, never from the clock.

    The arguments are the engine's. It is for one thread at a time. If either half raises, call `scheduler.fail`.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_batch_tokens: int | None,
        max_mixed_tokens: int | None,
        max_running: int,
        cache_tokens: int | None,
        memory_share: float,
        prefix_cache: bool,
        graphs: bool,
        drafter: Drafter | None,
    ) -> None:
        device, rows = model.device, batch_tokens(max_batch_tokens, model.device, "max_batch_tokens")
        mixed = rows if max_mixed_tokens is None else check_count(max_mixed_tokens, "max_mixed_tokens")
        settings = max_batch_tokens, max_mixed_tokens, max_running, prefix_cache, graphs, type(drafter)
        model.mesh.check_same(lambda: settings, "settings for an Engine")
        states = [*model.states, *(drafter.states if drafter else ())]
        most = Sizing(states, page_size(states, device), check_count(max_running, "max_running"), rows)
        sizing, tokens = model.mesh.together(lambda: most.choose(cache_tokens, memory_share, model.max_length, device))
        sizes = model.mesh.each(lambda: (sizing.sequences, sizing.rows, tokens))  # ranks must refuse and schedule alike
        sequences, rows, tokens = map(min, zip(*sizes, strict=True))
        sizing = replace(sizing, sequences=sequences, rows=rows)
        self.model, self._taps = model, drafter.taps if drafter else ()
        self.pool = Pool(sizing, tokens, device, prefix_cache)
        self.scheduler = Scheduler(self.pool, sizing.rows, mixed, max_running)
        self.forward = Forward(model, self.pool, graphs, max_running)
        self.speculation = Speculation(drafter, self.forward, sizing.rows)
        self._work: Work = []
        self._runs: list[Run] = []
        self._ahead: Ahead | None = None
        # Ranks that share experts agree on each step first, and a draft model reads what the next step overwrites.
        self._looks_ahead = model.mesh.experts.alone and isinstance(drafter, HostDrafter | None)
        self.steps = self._generated = 0
        self.listeners: list[Callable[[], None]] = []
        self._asynchronous = device.type == "cuda"

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def plan(self) -> Shape:
        """Schedule the next step, without touching the device. Returns the least shape that serves it."""
        if self._ahead is not None and self._ahead.serves(self.scheduler.running, self.pool):
            self._work = self.scheduler.decodes()
            return Shape(Mode.DECODE, len(self._work))
        work = self._work = self.scheduler.schedule()
        self._ahead = None
        self._runs = [Run(r.tokens_at(span), span, self.pool.leases[r].tables, r.version) for r, span in work]
        prefills = any(min(span.stop, len(request.tokens)) - span.start > 1 for request, span in work)
        return self.forward.shape(self._runs, prefills) if work else Shape()

    def run(self, shape: Shape) -> None:
        """Run the planned step. Unless `shape` is all zeros the model runs once, if need be on an idle row."""
        (work, self._work), (runs, self._runs) = (self._work, []), (self._runs, [])
        ahead, self._ahead = self._ahead if work else None, None
        if not shape.rows:
            return
        with torch.inference_mode(), exact_settings(self.model.device):
            self.pool.allocate()
            if not self._asynchronous:
                self.lull()
            if ahead is not None:
                features, versions = ahead.take(work)
            else:
                features, versions = self.forward("model", self.network, runs or [self.forward.idle()], shape)
                if self._asynchronous:
                    self.lull()
            if work:
                before = [len(request.tokens) for request, _ in work]
                complete_step(self.model.head, features[0], versions, work, self._meanwhile)
                self._generated += sum(len(request.tokens) for request, _ in work) - sum(before)
                self.speculation.step(Passed(work, features, shape.mode != Mode.DECODE), before)
                self.scheduler.advance(work)
                self.steps += 1
        if not self.scheduler.running:
            self._ahead = None  # it would keep the requests' versions alive

    def _meanwhile(self, requests: Sequence[Request], drawn: Tensor) -> None:
        """Launch the next step now, if it will have one row for each of these requests and no other."""
        steady = requests == self.scheduler.running and not any(map(self.speculation.expects, requests))
        if self._looks_ahead and self.forward.graphs.used and steady and not self.scheduler.may_admit:
            self._ahead = Ahead.launch(self.forward, self.network, requests, drawn)
        if self._asynchronous:
            self.lull()

    def lull(self) -> None:
        """This thread is about to wait for the device, or for work, so other threads can have the GIL for free."""
        for listener in self.listeners:
            listener()

    def network(self, batch: Batch) -> Sequence[Tensor]:
        """The head's input, then the drafter's taps."""
        return tapped(self.model, batch, self._taps) if self._taps else [self.model(batch)]

    def warm_up(self) -> None:
        self._ahead = None
        with torch.inference_mode(), exact_settings(self.model.device):
            self.pool.allocate()
            warm_up(self.forward, self.network, self.scheduler, self.speculation)

    def release(self) -> None:
        self._ahead = None
        self.forward.graphs.forget()
        self.pool.release()

    @property
    def stats(self) -> Stats:
        scheduler, pool, speculation = self.scheduler, self.pool, self.speculation
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_tokens=pool.tokens,
            cache_bytes=pool.bytes if pool.cache else 0,
            pages=sum(pages.count for pages in pool.pages.values()),
            pages_in_use=sum(pages.count - pages.available for pages in pool.pages.values()),
            steps=self.steps,
            preemptions=scheduler.preemptions,
            graph_captures=self.forward.graphs.captures,
            graph_replays=self.forward.graphs.replays,
            prompt_tokens=scheduler.prompt_tokens,
            generated_tokens=self._generated,
            prefix_queries=scheduler.prompt_tokens if pool.prefix_cache else 0,
            prefix_hits=scheduler.cached_tokens,
            drafts=speculation.drafts,
            drafted_tokens=speculation.drafted,
            accepted_tokens=speculation.accepted,
        )
