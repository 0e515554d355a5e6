"""`samebits convert`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from samebits.checkpoint import conversion
from samebits.checkpoint.writing import FORMATS
from samebits.cli.options import Device, Source
from samebits.runs.signals import Signals, Stopped


def convert(
    source: Source,
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A folder that does not exist yet.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help=f"One of {', '.join(FORMATS)}.")],
    merge: Annotated[
        str | None, typer.Option(metavar="ADAPTER", help="Add this LoRA adapter to the weights first.")
    ] = None,
    device: Device = None,
) -> None:
    """Write a checkpoint in another format, with or without an adapter merged in."""
    try:
        with Signals() as signals, signals.allowed():  # so that SIGTERM too removes the unfinished folder
            report = conversion.convert(source, destination, to, merge=merge, device=device)
    except Stopped as stop:
        raise typer.Exit(stop.status) from None
    size = f"{report.nbytes / 1e9:,.1f} GB" if report.nbytes >= 1e9 else f"{report.nbytes / 1e6:,.1f} MB"
    print(f"Wrote {destination}: {size} of weights, in {to}.", *_findings(report, to), sep="\n")


def _findings(report: conversion.Report, to: str) -> Iterator[str]:
    if report.inexact:
        yield (
            f"This loses precision in {report.inexact:,} tensors. The relative error is {report.share('error'):.2e} "
            f"over all {report.encoded:,} that were converted, and at most {report.worst[0]:.2e}, in {report.worst[1]}."
        )
    else:
        yield "No value was rounded."
    if report.merged:
        yield (
            f"The adapter changed {report.merged:,} tensors, by {report.share('adapter'):.2e} on the same scale, "
            f"and {report.surviving:.0%} of that change survives the rounding. "
            "Log-probs will not have the bits that they have with the adapter kept apart."
        )
    if names := report.unfit:
        yield f"{to} needs a multiple of 32 inputs, so {len(names):,} matrices are not quantized, such as {names[0]}."
    if names := report.copied:
        yield f"{len(names):,} matrices that samebits does not run are still in EXL3, such as {names[0]}."
