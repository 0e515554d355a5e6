"""`samebits train`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from samebits.checkpoint import load
from samebits.checkpoint.devices import real_device
from samebits.cli.options import (
    Activations,
    Adapter,
    Cp,
    Device,
    Dtype,
    Ep,
    IndexFormat,
    KvFormat,
    Pp,
    Source,
    Timeout,
    Transport,
    Trust,
    loading,
    numerics,
)
from samebits.cli.progress import steps_shown
from samebits.models.holding import whole_shapes
from samebits.parallel import Parallel, connect
from samebits.runs import Grpo, Options, Run, Settings, Stopped
from samebits.runs.settings import Decay
from samebits.train import IndexerLoss, LoRA, PolicyLoss

_run, _optimizer, _lora, _grpo = (
    partial(typer.Option, rich_help_panel=panel) for panel in ("The run", "The optimizer", "What learns", "GRPO")
)
_TARGETS = "With commas: attention, mlp, shared_experts, experts, head, indexer, or names such as q_proj."


def train(
    source: Source,
    data: Annotated[Path, _run(metavar="FILE", help="JSON Lines: messages, prompt + completion, text or input_ids.")],
    out: Annotated[Path, _run(metavar="DIR", help="For the adapter, the optimizer's state and the log.")],
    steps: Annotated[int | None, _run(help="The step to end at.", show_default="one pass")] = None,
    batch: Annotated[int, _run(help="Rows in a step.")] = Settings.batch,
    seed: Annotated[int, _run(help="For the order of rows, LoRA's start and sampling.")] = Settings.seed,
    resume: Annotated[bool, _run("--resume", help="Go on from the save in DIR, if there is one.")] = False,
    overwrite: Annotated[bool, _run("--overwrite", help="Replace the result in DIR.")] = False,
    save_every: Annotated[int, _run(help="Steps between saves.")] = Options.save_every,
    evaluation: Annotated[Path | None, _run("--eval", metavar="FILE", help="Held-out rows to score.")] = None,
    eval_every: Annotated[int | None, _run(help="Steps between scores.", show_default="--save-every")] = None,
    max_length: Annotated[int | None, _run(help="Refuse a row with more tokens.", show_default="the model's")] = None,
    micro_batch_tokens: Annotated[
        int | None, _run(help="Tokens in flight. It changes no bit.", show_default="8192; on CPU 1024")
    ] = None,
    lr: Annotated[float, _optimizer(help="AdamW's peak learning rate.")] = Settings.lr,
    schedule: Annotated[Decay, _optimizer(help="cosine and linear fall to 0 over --steps.")] = Settings.schedule,
    warmup: Annotated[int, _optimizer(help="Steps over which the learning rate rises.")] = Settings.warmup,
    weight_decay: Annotated[float, _optimizer(help="Decoupled, as in AdamW.")] = Settings.weight_decay,
    max_grad_norm: Annotated[float, _optimizer(help="Clip the gradient to this. 0 is off.")] = Settings.max_grad_norm,
    rank: Annotated[int | None, _lora(help="LoRA's rank.", show_default=str(LoRA.rank))] = None,
    alpha: Annotated[float | None, _lora(help="LoRA's scale is alpha / rank.", show_default=str(LoRA.alpha))] = None,
    targets: Annotated[str | None, _lora(help=_TARGETS, show_default=",".join(LoRA.targets))] = None,
    indexer_loss: Annotated[
        Literal["sparse", "warmup"] | None,
        _lora(help="Train the indexers too; in the dense warmup, only them.", show_default="off"),
    ] = None,
    indexer_weight: Annotated[float, _lora(help="The weight of the indexers' loss.")] = IndexerLoss.weight,
    reward: Annotated[
        str | None,
        _grpo(metavar="MODULE:FUNCTION", help="Run GRPO with reward(rollout, row). MODULE may be a .py file."),
    ] = None,
    group: Annotated[int, _grpo(help="Rollouts for each row.")] = Grpo.group,
    max_tokens: Annotated[int, _grpo(help="The most tokens in a rollout.")] = Grpo.max_tokens,
    temperature: Annotated[float, _grpo(help="For sampling and for the log-probs.")] = Grpo.temperature,
    kl: Annotated[float, _grpo(help="The weight of the KL to the base model.")] = PolicyLoss.kl,
    updates: Annotated[int, _grpo(help="Updates on each step's rollouts.")] = Grpo.updates,
    clip: Annotated[float, _grpo(help="How far ratios may leave 1, after the first update.")] = 0.2,
    clip_high: Annotated[float | None, _grpo(help="How far they may rise.", show_default="--clip")] = None,
    keep_rollouts: Annotated[bool, _grpo("--keep-rollouts", help="Write DIR/rollouts.jsonl.")] = False,
    adapter: Adapter = None,
    device: Device = None,
    dtype: Dtype = None,
    kv: KvFormat = None,
    index: IndexFormat = None,
    activations: Activations = None,
    span: Annotated[
        int | None, loading(help="Positions in one term of a sum: a multiple of 128.", show_default="512")
    ] = None,
    trust_remote_code: Trust = False,
    cp: Cp = 1,
    ep: Ep = None,
    pp: Pp = 1,
    timeout: Timeout = Parallel.timeout,
    transport: Transport = None,
) -> None:
    """Train a LoRA adapter on the rows of a file, or with --reward by GRPO on their prompts."""
    loss = PolicyLoss(clip=clip, clip_high=clip_high, kl=kl)
    grpo = Grpo(
        reward=reward or "", group=group, max_tokens=max_tokens, temperature=temperature, updates=updates, loss=loss
    )
    if reward is None and (keep_rollouts or grpo != Grpo(reward="")):
        raise ValueError("GRPO's options need --reward")
    if indexer_loss is None and indexer_weight != IndexerLoss.weight:
        raise ValueError("--indexer-weight needs --indexer-loss")
    names = None if targets is None else targets.replace(",", " ").split()
    lora: dict[str, Any] = {
        key: x for key, x in [("rank", rank), ("alpha", alpha), ("targets", names)] if x is not None
    }
    if reward is not None and pp > 1:
        raise ValueError("--reward samples, which pipeline stages cannot; use --ep and --cp")
    layout = Parallel(cp=cp, ep=ep, pp=pp, timeout=timeout, transport=transport)
    place = real_device(device, layout)
    settings = Settings(
        steps=steps,
        batch=batch,
        seed=seed,
        span=span,
        lr=lr,
        schedule=schedule,
        warmup=warmup,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        lora=LoRA(**lora, seed=seed) if lora else None,
        adapter=adapter,
        indexer=IndexerLoss(weight=indexer_weight, warmup=indexer_loss == "warmup") if indexer_loss else None,
        grpo=None if reward is None else grpo,
    )
    options = Options(
        resume=resume,
        overwrite=overwrite,
        save_every=save_every,
        evaluation=evaluation and evaluation.expanduser(),
        eval_every=eval_every,
        max_length=max_length,
        micro_batch_tokens=micro_batch_tokens,
        keep_rollouts=keep_rollouts,
    )
    rounding, mesh = numerics(kv, index, activations), connect(layout, place)
    run = Run(data.expanduser(), out.expanduser(), settings, options, mesh)
    model = load(
        source,
        device=place,
        dtype=dtype,
        numerics=rounding,
        adapter=adapter,
        parallel=mesh,
        trust_remote_code=trust_remote_code,
    )
    rows = len(run.rows) + len(run.held_out)
    print(f"Checking {rows:,} row{'s' * (rows > 1)}.", flush=True)
    run.prepare(model)
    size = sum(shape.numel() for shape in whole_shapes(model, run.trainer.adapter.weights).values())
    where = model.device if mesh.size == 1 else f"{mesh.size} ranks"
    print(f"Training {size:,} weights on {where}, from step {run.step} to {run.steps}.", flush=True)
    _train(run)
    print(f"Saved {run.folder.result}")


def _train(run: Run) -> None:
    try:
        with steps_shown(run.step, run.steps) as show:
            run.train(show)
    except Stopped as stop:
        print(f"Stopped by {stop}. {_last_save(run)}", file=sys.stderr)
        raise typer.Exit(stop.status) from None
    except Exception as error:
        error.add_note(_last_save(run))
        raise


def _last_save(run: Run) -> str:
    if not run.saved_step:
        return "Nothing is saved yet, so the same command, with or without --resume, starts again."
    how = "--resume in place of --overwrite" if run.options.overwrite else "--resume"
    return f"Step {run.saved_step} is saved in {run.folder.path}; the same command with {how} goes on from it."
