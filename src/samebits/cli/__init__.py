"""The `samebits` command."""

import sys

import torch
import typer
from huggingface_hub.utils.tqdm import disable_progress_bars

from samebits.cli.check import check
from samebits.cli.generate import generate

app = typer.Typer(
    help="Serve and score language models with bit-identical log-probs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(check)


def main() -> None:
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        app(prog_name="samebits")
    except (ValueError, FloatingPointError, torch.OutOfMemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
