"""Which positions of which requests go into the next step."""

from collections import OrderedDict
from collections.abc import Iterable

from samebits.engine.pool import Pool
from samebits.engine.request import Request

Work = list[tuple[Request, range]]  # positions past a request's tokens are drafted


class Scheduler:
    """Oldest first. When pages run out, the youngest running request gives up its own and later starts again.

    A request is admitted only when all older ones have had their fill of the step, so a long prompt is the youngest
    while it is prefilled, and every step also decodes. Such a step prefills at most `max_mixed_tokens`.
    """

    def __init__(self, pool: Pool, max_batch_tokens: int, max_mixed_tokens: int, max_running: int) -> None:
        self.pool, self.max_batch_tokens, self.max_running = pool, max_batch_tokens, max_running
        self.max_mixed_tokens = max_mixed_tokens
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: list[Request] = []
        self._refused: Request | None = None  # for which there is no room until another ends
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0

    def add(self, requests: Iterable[Request]) -> None:
        self.waiting.update(dict.fromkeys(requests))

    def decodes(self) -> Work:
        """One more row for each running request, all of which have the page for it."""
        return [(request, range(request.computed, request.computed + 1)) for request in self.running]

    @property
    def may_admit(self) -> bool:
        return len(self.running) < self.max_running and next(iter(self.waiting), self._refused) is not self._refused

    def schedule(self) -> Work:
        work: Work = []
        budget, preempted, decoding = self.max_batch_tokens, self.preemptions, False
        while budget and (len(work) < len(self.running) or (preempted == self.preemptions and self._admit())):
            request = self.running[len(work)]
            room = min(self.pool.room(request, window) for window in self.pool.pages)
            stop, drafted = len(request.tokens), min(len(request.draft), request.verified)
            decodes = bool(request.logprobs) and request.computed == stop - 1
            if decoding and not decodes:
                budget = min(budget, self.max_mixed_tokens)
            span = range(request.computed, min(stop + drafted, request.computed + budget, room))
            if span:
                self.pool.grow(request, span.stop)
                self.pool.publish(request, min(stop, span.stop))
                work.append((request, span))
                budget, decoding = budget - len(span), decoding or decodes
            else:
                self._preempt()
        only_decodes = all(len(span) == 1 for _, span in work)
        self._refused = next(iter(self.waiting), None) if budget and only_decodes else None
        return work

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        request = next(iter(self.waiting))
        if not self.pool.holds_windows([*self.running, request]):
            return False
        self.pool.open(request)
        # A prompt that cannot be finished would only be pre-empted. Windows free their pages on the way.
        if any(
            self.pool.room(request, window) < (len(request.tokens) if window is None else request.computed + 1)
            for window in self.pool.pages
        ):
            self.pool.close(request)
            return False
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.prompt_tokens += len(request.prompt_ids)
            self.cached_tokens += request.computed
        self.running.append(self.waiting.popitem(last=False)[0])
        return True

    def _preempt(self) -> None:
        request = self.running.pop()
        self.pool.close(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def advance(self, work: Work) -> None:
        """The rows of rejected tokens lie past `computed`, where nothing reads them before they are written again."""
        for request, span in work:
            request.computed = min(span.stop, len(request.tokens) - 1)
            self.pool.publish(request, request.computed)
            self.pool.slide(request)
        self._retire()
        # A value that is not finite also spoils the earlier rows of its tile, in pages that others may share.
        if any(isinstance(request.outcome, FloatingPointError) for request, _ in work):
            while self.running:
                self._preempt()
            self.pool.reset()

    def abort(self, requests: Iterable[Request] | None = None) -> None:
        """End these requests, or all."""
        for request in [*self.running, *self.waiting] if requests is None else requests:
            if request.outcome is None:
                request.finish("abort")
                self.waiting.pop(request, None)
        self._retire()

    def fail(self, error: Exception) -> None:
        """After a step that broke off, pages may be published but unwritten, so nothing in the pool is kept."""
        failed, self.running = self.running, []
        if not failed:  # the fault lies with those that wait, and would come again
            failed, self.waiting = list(self.waiting), OrderedDict()
        self.pool.reset()
        for request in failed:
            if request.outcome is None:
                request.fail(error)

    def _retire(self) -> None:
        for request in self.running:
            if request.outcome is not None:
                self.pool.close(request)
                self._refused = None
        self.running = [request for request in self.running if request.outcome is None]
