"""How far one `generate` call has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from samebits.engine.request import Delta


class Tally:
    def __init__(self) -> None:
        self.finished = self.tokens = 0
        self.error: Exception | None = None

    def add(self, item: Delta | Exception) -> None:
        if isinstance(item, Exception):
            self.error = item
        else:
            self.tokens += len(item.token_ids)
            self.finished += item.rollout is not None

    @contextlib.contextmanager
    def bar(self, rollouts: int, wanted: bool) -> Iterator[Callable[[], None]]:
        """Yields a function that brings the bar up to date."""
        if not (wanted and sys.stderr.isatty()):
            yield lambda: None
            return
        columns = BarColumn(), MofNCompleteColumn(), "rollouts, {task.fields[tokens]} tokens", TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            task = progress.add_task("", total=rollouts, tokens=0)
            yield lambda: progress.update(task, completed=self.finished, tokens=self.tokens)
