"""`samebits.Engine`: takes requests from any thread, and runs steps until they are done."""

import asyncio
import contextlib
import secrets
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from samebits.chat.prompt import Prompt, Tools, encode
from samebits.engine.background import keep_stepping
from samebits.engine.crew import Crew
from samebits.engine.drafters import DrafterChoice, choose_drafter
from samebits.engine.grammar import Guide
from samebits.engine.intake import Intake
from samebits.engine.progress import Tally
from samebits.engine.request import Delta, Request, Rollout, noise_keys
from samebits.engine.sampling import Sampling
from samebits.engine.worker import Stats, Worker
from samebits.models import Model


class Engine:
    """Samples rollouts, with continuous batching over a paged cache. No argument changes a token or a log-prob.

    `max_batch_tokens` bounds the rows of a step (8,192 on a GPU, 1,024 on CPU), and `max_running` its sequences.
    `max_mixed_tokens` bounds the prompt rows of a step that also decodes, and so the wait between two tokens.
    The pool holds `cache_tokens`; by default, as many as fit in `memory_share` of the free GPU memory, or in 1 GiB on
    CPU. `graphs` runs small steps on a GPU as CUDA graphs. `drafter` is "ngram", "mtp" or a draft model's folder.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_batch_tokens: int | None = None,
        max_mixed_tokens: int | None = None,
        max_running: int = 256,
        cache_tokens: int | None = None,
        memory_share: float = 0.5,
        prefix_cache: bool = True,
        graphs: bool = True,
        drafter: DrafterChoice = None,
    ) -> None:
        if model.mesh.pipeline.size > 1:
            raise ValueError("pp would make each token wait for every stage, so it is for training only; use tp and ep")
        self.model = model
        self._worker = Worker(
            model,
            max_batch_tokens=max_batch_tokens,
            max_mixed_tokens=max_mixed_tokens,
            max_running=max_running,
            cache_tokens=cache_tokens,
            memory_share=memory_share,
            prefix_cache=prefix_cache,
            graphs=graphs,
            drafter=choose_drafter(drafter, model),
        )
        self._pool = self._worker.pool
        self._intake = Intake(self._worker) if model.mesh.world.alone else Crew(self._worker)
        self._lock = threading.Lock()  # held during a step
        self._stepping = threading.Lock()  # held while a background thread runs

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[Rollout]:
        """`n` rollouts for each prompt, prompt-major. If any prompt is refused, none is run.

        A prompt is a string, a list of chat messages or a list of token ids. `progress` shows a bar on a terminal.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if prompts and isinstance(prompts[0], Mapping | int):
            raise ValueError("generate takes a list of prompts: wrap a single chat or list of token ids in a list")
        settings = list(sampling) if isinstance(sampling, Sequence) else [sampling or Sampling()] * len(prompts)
        if len(settings) != len(prompts):
            raise ValueError(f"got {len(settings)} Sampling settings for {len(prompts)} prompts")
        tally = Tally()
        requests = [
            request
            for i, (prompt, setting) in enumerate(zip(prompts, settings, strict=True))
            for request in self._requests(prompt, setting, f"prompt {i}", tools, chat_template_kwargs, tally.add)
        ]
        for request in requests:
            request.streamed = False
        self._intake.add(requests)
        try:
            with tally.bar(len(requests), progress and self.model.mesh.rank == 0) as redraw:
                while tally.finished < len(requests) and tally.error is None:
                    self._step()
                    redraw()
        finally:
            self._abort(requests)
            if not self.model.mesh.world.alone and self._intake.busy:  # another rank may be waiting for a step
                self._wake()
        if tally.error is not None:
            raise tally.error
        return [request.outcome for request in requests if isinstance(request.outcome, Rollout)]

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling,
        deliver: Callable[[Delta | Exception], None],
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Callable[[], None]:
        """Join the running batch, from any thread. Returns a function that aborts the request.

        The engine's thread calls `deliver`, which must be quick and not raise, with each delta or with an error.
        """
        requests = self._requests(prompt, sampling, "the prompt", tools, chat_template_kwargs, deliver)
        self._intake.add(requests)
        self._wake()
        return partial(self._abort, requests)

    def on_lull(self, listener: Callable[[], None]) -> None:
        """The engine's thread will call it after deliveries, once the next step is on the device or there is none.

        A thread that `deliver` wakes takes the GIL just when the engine needs it. One that is woken here does not.
        """
        self._worker.listeners.append(listener)

    async def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Join the running batch, and yield tokens as they come. Closing or cancelling aborts the request."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        def deliver(item: Delta | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, item)

        sampling = sampling or Sampling()
        if isinstance(sampling, Sampling) and sampling.grammar:  # it may take a second to compile, and is then cached
            await asyncio.to_thread(Guide, sampling.grammar, self.model)
        abort = self.submit(prompt, sampling, deliver, tools=tools, chat_template_kwargs=chat_template_kwargs)
        try:
            unfinished = sampling.n
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item.rollout is not None
                yield item
        finally:
            abort()

    async def sample(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Rollout]:
        """Join the running batch, and return the `n` rollouts of one prompt. Cancelling aborts the request."""
        deltas = self.stream(prompt, sampling, tools=tools, chat_template_kwargs=chat_template_kwargs)
        return sorted([delta.rollout async for delta in deltas if delta.rollout], key=lambda rollout: rollout.index)

    def abort(self) -> None:
        """End every request now in the engine. Each returns what it has, with `finish_reason="abort"`."""
        self._intake.abort(None)

    def warm_up(self) -> None:
        """Compile the kernels and capture the graphs that steps use, with and without the adapters now loaded."""
        with self._lock, self.model.mesh.turn():
            self._worker.warm_up()

    def release(self) -> None:
        """Give the pool's memory back, with its cached prefixes and graphs. The next request takes it again."""
        with self._lock:
            self._intake.settle()
            if self._intake.busy:
                raise RuntimeError("the engine still has requests; wait for them, or abort them")
            self._worker.release()
        torch.cuda.empty_cache()

    @property
    def stats(self) -> Stats:
        return self._intake.stats

    def _requests(
        self,
        prompt: Prompt,
        sampling: Sampling,
        what: str,
        tools: Tools | None,
        template: Mapping[str, Any] | None,
        deliver: Callable[[Delta | Exception], None],
    ) -> list[Request]:
        model = self.model
        if not isinstance(sampling, Sampling):
            raise ValueError(f"sampling must be a samebits.Sampling, not {type(sampling).__name__}")
        ids = encode(model, prompt, what, tools, template)
        if sampling.stop and model.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model has none; give stop_token_ids")
        if sampling.stop_token_ids:
            model.check_tokens(sampling.stop_token_ids, "stop_token_ids")
        if biased := dict(sampling.logit_bias):
            model.check_tokens([min(biased), max(biased)], "logit_bias")
        if sampling.max_tokens and len(ids) == model.max_length:
            raise ValueError(f"{what} is too long: its {len(ids)} tokens fill the model's context")
        # Cutting a rollout short here would make it depend on the size of the pool.
        if min(len(ids) + sampling.max_tokens, model.max_length) > self._pool.tokens:
            raise ValueError(
                f"{what} is too long for the pool: {len(ids)} tokens and max_tokens={sampling.max_tokens} "
                f"do not fit in cache_tokens={self._pool.tokens}"
            )
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        keys = noise_keys(seed, ids, sampling.n)
        return [Request(model, ids, sampling, seed, index, key, None, deliver) for index, key in enumerate(keys)]

    def _abort(self, requests: Iterable[Request]) -> None:
        if unfinished := [request for request in requests if request.outcome is None]:
            self._intake.abort(unfinished)
            self._wake()

    def _wake(self) -> None:
        keep_stepping(self._stepping, lambda: self._intake.busy, self._step, self.abort)

    def _step(self) -> None:
        """Run one step, unless another thread is doing so."""
        if not self._lock.acquire(timeout=0.01):
            return
        steps = self._worker.steps
        try:
            self._intake.step()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the step's activations while the error lives
            self._intake.fail(error if isinstance(error, Exception) else RuntimeError("the step was interrupted"))
            if not isinstance(error, Exception):
                raise
        finally:
            if steps == self._worker.steps or not self._intake.busy:  # or else the next step's lull is soon
                self._worker.lull()
            self._lock.release()
