"""The weights that samplers use, of which only the most recently used stay in memory."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from datetime import datetime
from typing import NamedTuple

from samebits.models.model import BASE
from samebits.server.backend import Backend
from samebits.server.folder import known_as
from samebits.server.tinker import commands
from samebits.server.tinker.checkpoints import Checkpoint


class Weights(NamedTuple):
    adapter: str
    checkpoint: Checkpoint | None = None  # from which they can be loaded again
    saved: datetime | None = None


class Shelf:
    """The SDK never says that it is done with a sampler. Weights that a request uses are kept beyond `most`."""

    def __init__(self, backend: Backend, most: int) -> None:
        self._backend, self._most = backend, most
        self._held: OrderedDict[str, asyncio.Future[None]] = OrderedDict()
        self._users: Counter[str] = Counter()

    async def freeze(self, model: str, adapter: str) -> None:
        """In place of any weights of that name."""
        self._held[adapter] = self._backend.call(commands.freeze, model, adapter)
        async with self.using(Weights(adapter)):
            pass

    @contextlib.asynccontextmanager
    async def using(self, weights: Weights) -> AsyncIterator[None]:
        self._users[weights.adapter] += 1
        try:
            if weights.adapter != BASE:
                await self._fetch(weights)
            yield
        finally:
            self._users -= Counter([weights.adapter])
            self._trim()

    async def _fetch(self, weights: Weights) -> None:
        if weights.adapter not in self._held:
            self._held[weights.adapter] = asyncio.ensure_future(self._load(weights))
        self._held.move_to_end(weights.adapter)
        try:
            await asyncio.shield(ready := self._held[weights.adapter])
        except Exception:
            if self._held.get(weights.adapter) is ready:
                self._drop(weights.adapter)
            raise

    async def _load(self, weights: Weights) -> None:
        if weights.checkpoint is None:
            raise ValueError(
                f"this sampler's weights were dropped, as the server keeps the {self._most} last used "
                "(--max-samplers); those from save_weights_for_sampler are kept on disk"
            )
        with known_as(weights.checkpoint.path, weights.checkpoint.folder):
            await self._backend.call(commands.load, weights.adapter, weights.checkpoint.folder)
        if (await asyncio.to_thread(weights.checkpoint.read)).time != weights.saved:
            raise ValueError(f"{weights.checkpoint.path} was overwritten; make a new sampling client")

    def drop_all(self, prefix: str) -> None:
        for adapter in [adapter for adapter in self._held if adapter.startswith(prefix)]:
            self._drop(adapter)

    def _trim(self) -> None:
        for adapter in list(self._held)[: -self._most]:
            if not self._users[adapter] and self._held[adapter].done():
                self._drop(adapter)

    def _drop(self, adapter: str) -> None:
        self._held.pop(adapter, None)
        self._backend.call(commands.drop, adapter)
