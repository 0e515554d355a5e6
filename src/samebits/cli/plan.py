"""`samebits plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.checkpoint.builtin import BUILTIN, is_builtin
from samebits.checkpoint.files import Files, read_json
from samebits.cli.options import Activations, Cp, Ep, IndexFormat, KvFormat, Pp, Tp, numerics
from samebits.models.checks import check_count
from samebits.parallel import Parallel
from samebits.plan import Budget, Workload, rollout, training
from samebits.train import LoRA

_AXES = {"stage": "gradients", "replicas": "experts' gradients"}


def plan(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A config.json, or a model as for the other commands.")
    ],
    gpus: Annotated[int, typer.Option(help="Ranks in all.")],
    context: Annotated[int, typer.Option(help="Tokens in a sequence.")],
    cp: Cp = 1,
    ep: Ep = None,
    pp: Pp = 1,
    tp: Tp = 1,
    sequences: Annotated[int, typer.Option(help="Whole contexts that each data rank samples at once.")] = 1,
    batch_tokens: Annotated[int, typer.Option(help="Tokens in flight on a rank.")] = 8192,
    rank: Annotated[int, typer.Option(help="LoRA's rank.")] = LoRA.rank,
    targets: Annotated[str, typer.Option(help="LoRA's targets, as for train.")] = ",".join(LoRA.targets),
    indexer_loss: Annotated[bool, typer.Option("--indexer-loss", help="Train the indexers too.")] = False,
    kv: KvFormat = None,
    index: IndexFormat = None,
    activations: Activations = None,
) -> None:
    """Work out each GPU's memory and the bytes that it sends, in rollout and in training. It needs no GPU."""
    counts = {"--gpus": gpus, "--context": context, "--batch-tokens": batch_tokens, "--sequences": sequences}
    for name, count in counts.items():
        check_count(count, name)
    layout, lora = Parallel(cp=cp, ep=ep, pp=pp, tp=tp), LoRA(rank, targets=targets.replace(",", " ").split())
    if gpus < (least := pp * max(cp * tp, ep or 1)):
        raise ValueError(f"this layout needs at least {least} GPUs, and --gpus is {gpus}")
    layout.groups(gpus)
    if tp > 1 and pp > 1:
        raise ValueError("--tp is for rollouts and --pp for training, so no job can have both")
    work = Workload(_options(config), numerics(kv, index, activations), gpus, context, batch_tokens)
    print(f"{config} on {gpus} GPUs: cp {cp}, ep {ep or tp}, pp {pp}, tp {tp}. Figures are for the fullest rank.")
    if pp == 1:
        _show(f"Rollout, {gpus // tp * sequences:,} at once", rollout(work, layout, sequences))
    if tp == 1:
        _show(f"Training, {gpus // cp // pp:,} at once", training(work, layout, lora, indexer_loss))


def _options(config: str) -> dict[str, Any]:
    if is_builtin(config):
        return BUILTIN[config]
    path = Path(config).expanduser()
    return read_json(path) if path.suffix == ".json" or path.is_file() else Files(config).json("config.json")


def _show(title: str, budget: Budget) -> None:
    print(f"\n{title}")
    for name, size in {**budget.memory, "total": budget.total}.items():
        print(f"  {name:<24}{size / 2**30:>9.2f} GiB")
    for step, sent in budget.sent.items():
        parts = [f"{size / 2**20:,.1f} MiB for {_AXES.get(axis, axis)}" for axis, size in sent.most_common()]
        print(f"  sent in each {step}: {', '.join(parts) or 'nothing'}")
