"""`samebits check`."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from samebits.check.gradients import training_rows
from samebits.check.oracle import caveats, distances
from samebits.check.paths import Comparison, default_context
from samebits.checkpoint import load
from samebits.checkpoint.devices import real_device
from samebits.cli.options import (
    Activations,
    Cp,
    Device,
    Dtype,
    Ep,
    IndexFormat,
    KvFormat,
    Pp,
    Source,
    Timeout,
    Tp,
    Transport,
    Trust,
    numerics,
)
from samebits.cli.ranks import compare_ranks
from samebits.parallel import Parallel, connect


def check(
    source: Source,
    context: Annotated[
        int | None,
        typer.Option(help="Tokens in the longest prompt.", show_default="enough for an indexer to drop keys"),
    ] = None,
    tokens: Annotated[int, typer.Option(help="Tokens sampled after each prompt.")] = 16,
    seed: Annotated[int, typer.Option(help="For the prompts and the sampling.")] = 0,
    against: Annotated[
        Literal["transformers"] | None, typer.Option(help="Also measure the distance from this library.")
    ] = None,
    training: Annotated[bool, typer.Option(help="Also compare the training pass and its gradients.")] = True,
    device: Device = None,
    dtype: Dtype = None,
    kv: KvFormat = None,
    index: IndexFormat = None,
    activations: Activations = None,
    trust_remote_code: Trust = False,
    digest: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with another run's digest.")] = None,
    save_digest: Annotated[Path | None, typer.Option(metavar="FILE", help="Write this run's digest.")] = None,
    cp: Cp = 1,
    ep: Ep = None,
    pp: Pp = 1,
    tp: Tp = 1,
    timeout: Timeout = Parallel.timeout,
    transport: Transport = None,
) -> None:
    """Compare log-probs and gradients across paths and batchings. Exits with 1 if a bit differs.

    Under torchrun, compare the layout with one rank, or with a digest.
    """
    layout = Parallel(cp=cp, ep=ep, pp=pp, tp=tp, timeout=timeout, transport=transport)
    rounding = numerics(kv, index, activations)
    mesh = connect(layout, place := real_device(device, layout))
    loaded = partial(load, source, device=place, dtype=dtype, numerics=rounding, trust_remote_code=trust_remote_code)
    if mesh.size > 1 or digest or save_digest:
        if against or not training:
            raise ValueError("--against and --no-training are for one rank, without a digest")
        failed = compare_ranks(lambda each: loaded(parallel=each), mesh, (context, tokens, seed), digest, save_digest)
        print("\nFAILED: bits differ." if failed else "\nOK: no bit differs.", flush=True)
        mesh.each(lambda: None)  # torchrun ends every rank as soon as one fails
        raise typer.Exit(int(failed))
    model = loaded()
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
