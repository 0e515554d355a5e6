"""A thread that runs commands in one order, and on every rank."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from samebits.parallel import Mesh, RankError
from samebits.server.errors import ApiError

Result = TypeVar("Result")
_END, _STILL_HERE = "end", "still here"


class Lane:
    """Rank 0 calls `submit`, `beat` and `close`. The others call `follow`."""

    def __init__(self, state: object, mesh: Mesh, name: str) -> None:
        self._state, self._ranks = state, mesh.channel()
        self._thread = ThreadPoolExecutor(1, f"samebits-{name}")
        self.lost: RankError | None = None
        self.working = False

    def submit(self, function: Callable[..., Result], args: Any, kwargs: Any, **local: Any) -> Future[Result]:
        """`local` arguments stay on this rank."""
        own = partial(function, self._state, *args, **kwargs, **local)
        return self._thread.submit(self._lead, (function, args, kwargs), own)

    def beat(self) -> None:
        """A rank that hears nothing for the mesh's timeout gives up."""
        self._thread.submit(self._lead, _STILL_HERE, lambda: None)

    def close(self) -> None:
        """Waits for the commands that were submitted."""
        self._thread.submit(self._lead, _END, lambda: None)
        self._thread.shutdown()

    def _lead(self, message: object, own: Callable[[], Result]) -> Result:
        if self.lost:
            raise RankError(str(self.lost))
        try:
            self._ranks.first_object(message)
            self.working = message != _STILL_HERE
            return own()
        except RankError as error:
            self.lost = error
            raise
        finally:
            self.working = False

    def follow(self) -> None:
        message: Any
        while (message := self._ranks.first_object(None)) != _END:
            if message == _STILL_HERE:
                continue
            function, args, kwargs = message
            try:
                function(self._state, *args, **kwargs)
            except RankError:
                raise
            except (ApiError, ValueError):
                pass  # rank 0 has the same error, and tells the client
            except Exception:
                logging.exception("%s failed on this rank", function.__name__)
