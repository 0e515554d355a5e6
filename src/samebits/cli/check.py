"""`samebits check`."""

from enum import StrEnum
from itertools import chain
from typing import Annotated

import torch
import typer

from samebits.check.gradients import training_rows
from samebits.check.oracle import caveats, distances
from samebits.check.paths import Comparison, default_context
from samebits.checkpoint import load
from samebits.cli.options import Activations, Device, Dtype, IndexFormat, KvFormat, Source, Trust, numerics


class Oracle(StrEnum):
    transformers = "transformers"


def check(
    source: Source,
    context: Annotated[
        int | None,
        typer.Option(help="Tokens in the longest prompt.", show_default="enough for an indexer to drop keys"),
    ] = None,
    tokens: Annotated[int, typer.Option(help="Tokens sampled after each prompt.")] = 16,
    seed: Annotated[int, typer.Option(help="For the prompts and the sampling.")] = 0,
    against: Annotated[Oracle | None, typer.Option(help="Also measure the distance from this library.")] = None,
    training: Annotated[bool, typer.Option(help="Also compare the training pass and its gradients.")] = True,
    device: Device = None,
    dtype: Dtype = None,
    kv: KvFormat = None,
    index: IndexFormat = None,
    activations: Activations = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compare log-probs and gradients across paths and batchings. Exits with 1 if a bit differs."""
    model = load(
        source,
        device=device,
        dtype=dtype,
        numerics=numerics(kv, index, activations),
        trust_remote_code=trust_remote_code,
    )
    context = default_context(model, tokens) if context is None else context
    comparison = Comparison(model, context, tokens, seed)
    formats = (f"{name}={getattr(model.numerics, name)}" for name in ("kv", "index", "activations"))
    precision = ", ".join([str(model.dtype).removeprefix("torch."), *formats])
    print(f"{source} on {model.device}: {precision}; prompts of up to {context} tokens\n")
    print(f"{'Against each decoded alone':<28}{'':<32}{'compared':>9}{'differ':>9}")
    failed = False
    trainable = model.dtype != torch.float16
    for row in chain(comparison.rows(), training_rows(comparison) if training and trainable else ()):
        print(f"{row.path:<28}{row.note:<32}{row.compared:>9}{row.differing:>9}", flush=True)
        failed |= row.differing > 0
        if row.culprit:
            print(f"  first differs at {row.culprit}")
    if training and not trainable:
        print("Note: float16 cannot be trained, so no gradient was compared.")
    if against is not None:
        sizes = "".join(f"{name:>9}" for name in ("median", "mean", "largest", "compared", "differ"))
        print(f"\n{'Oracle: transformers in float32':<33}{sizes}")
        for what, compared, differing, *gaps in distances(source, model, comparison.sequences, tokens):
            print(f"{what:<33}{''.join(f'{gap:>9.1e}' for gap in gaps)}{compared:>9}{differing:>9}", flush=True)
        for caveat in caveats(source, model):
            print(f"Note: {caveat}.")
    print("\nFAILED: bits differ." if failed else "\nOK: no bit differs between samebits' paths.")
    raise typer.Exit(int(failed))
