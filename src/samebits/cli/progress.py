"""How `samebits train` shows its steps."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

_SHOWN = {
    "loss": "loss {:.4f}",
    "reward": "reward {:.3f}",
    "mismatches": "mismatches {}",
    "indexer_loss": "indexer loss {:.4f}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.3g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "eval_loss": "eval loss {:.4f}",
    "eval_reward": "eval reward {:.3f}",
}


@contextlib.contextmanager
def steps_shown(done: int, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that prints a line for a step. On a terminal, a bar stays below the lines."""
    terminal = sys.stdout.isatty()
    columns = BarColumn(), MofNCompleteColumn(), "steps in", TimeElapsedColumn(), "left", TimeRemainingColumn()
    console = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)  # a reward may print through it
    bar = Progress(
        *columns, console=console, transient=True, redirect_stderr=sys.stderr.isatty(), speed_estimate_period=3600
    )
    task = bar.add_task("", total=steps, completed=done)

    def show(record: Mapping[str, Any]) -> None:
        figures = (form.format(record[name]) for name, form in _SHOWN.items() if name in record)
        print("  ".join([f"step {record['step']}/{steps}", *figures]))
        sys.stdout.flush()
        bar.update(task, completed=record["step"])

    with bar if terminal else contextlib.nullcontext():
        yield show
