"""Memory and traffic of the first rank, which takes what does not divide, in the fullest stage.

Routing is taken to be even, and the allocator to waste nothing.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits import ops
from samebits.checkpoint.building import outline
from samebits.engine.sizing import Sizing
from samebits.layers.batch import Batch, page_size
from samebits.layers.versions import RowVersions
from samebits.models import Model
from samebits.models.adapter import Adapter
from samebits.models.gradients import Gradients
from samebits.models.pack import Pack, Scored, rounds
from samebits.models.tape import Tape, Values
from samebits.numerics import Numerics
from samebits.parallel import Mesh, Parallel
from samebits.parallel.dispatch import Room
from samebits.plan.rehearsal import counted_mesh, rehearsal
from samebits.train import LoRA


class Workload(NamedTuple):
    options: dict[str, Any]  # config.json
    numerics: Numerics | None
    ranks: int
    context: int
    rows: int  # in flight on a rank


class Budget(NamedTuple):
    memory: dict[str, int]  # bytes, which add up to the peak
    sent: dict[str, Counter[str]]  # for each kind of step, bytes along each axis

    @property
    def total(self) -> int:
        return sum(self.memory.values())


def _outline(work: Workload, mesh: Mesh) -> Model:
    model = outline(work.options, work.numerics, mesh)
    if work.context > model.max_length:
        raise ValueError(f"the context is {work.context:,} tokens, and the model takes {model.max_length:,}")
    return model


def _weights(model: Model) -> int:
    return sum({id(x): x.nbytes for op in model.ops for x in op.parameters(recurse=False)}.values())


def _nbytes(values: Iterable[Tensor | None]) -> int:
    return sum(x.nbytes for x in values if x is not None)


def _taken(sent: Counter[str]) -> Counter[str]:
    found = +sent
    sent.clear()
    return found


def rollout(work: Workload, layout: Parallel, sequences: int) -> Budget:
    """For a pool that holds so many whole contexts on each data rank."""
    sent = Counter[str]()
    model = _outline(work, counted_mesh(replace(layout, cp=1), work.ranks, 0, sent))
    page = page_size(model.states, model.device)
    pages = range(-(-work.context // page))
    cache = {state: state.allocate(len(pages) * page, model.device) for state in model.states}

    def step(spans: list[range], room: Room | None) -> Counter[str]:
        paging = ops.Paging.build(spans, [pages] * len(spans), page, model.device)
        hidden = model(Batch(paging.positions, {state.window: paging for state in cache}, cache, room=room))
        model.head.logits(hidden[: len(spans)], RowVersions())
        return _taken(sent)

    with rehearsal() as memory, torch.no_grad():
        last, rows = range(work.context)[-1:], range(work.context)[-work.rows :]
        room = Room(*(torch.empty(size, dtype=torch.int32, device=model.device) for size in (1, sequences)))
        traffic = {
            f"prefill of {len(rows):,} tokens": step([rows], None),
            f"decode of {sequences:,}": step([last] * sequences, room),
        }
    pool = Sizing(model.states, page, sequences, work.rows).bytes(sequences * work.context)
    return Budget({"weights": _weights(model), "cache": pool, "activations": memory.peak}, traffic)


def training(work: Workload, layout: Parallel, lora: LoRA, indexer: bool) -> Budget:
    """For a step with a sequence of the whole context on each data rank, or enough of them to fill a pipeline."""
    entry, budgets = None, []
    for stage in range(layout.pp):
        sent = Counter[str]()
        mesh = counted_mesh(layout, work.ranks, stage * work.ranks // layout.pp, sent)
        budget, entry = _stage(_outline(work, mesh), work, lora, indexer, entry, sent)
        budgets.append(budget)
    return max(budgets, key=lambda budget: budget.total)


def _stage(
    model: Model, work: Workload, lora: LoRA, indexer: bool, entry: tuple[Values, bool] | None, sent: Counter[str]
) -> tuple[Budget, tuple[Values, bool]]:
    mesh, sequences = model.mesh, [Scored([0] * (work.context + 1), 1.0)] * model.mesh.data.size
    tensors, alphas = lora.empty(model, model.device)
    if indexer and not model.whole.own_weights():
        raise ValueError("--indexer-loss was given, but this model has no indexer")
    if not (alphas or indexer):
        raise ValueError("there is nothing to train: --targets match nothing in this model")
    tensors |= model.own_weights() if indexer and "indexer" not in lora.targets else {}
    with rehearsal() as memory:
        adapter = Adapter(tensors, alphas, model.device, trainable=True)
        version = model.rack.publish(*adapter.arranged(model.ops, model.dtype, model.device))
        gradients = Gradients(model, version, list(adapter.flat))
        fixed, memory.peak = memory.now, memory.now
        pack = Pack(
            model, sequences, rounds(model, [work.context] * len(sequences), work.rows, True)[0], gradients.rows
        )
        tape = Tape(model, pack, entry, gradients)
        outputs, learns = tape.take(), tape.learns
        kept, received = memory.now - fixed - _nbytes(outputs), _nbytes(entry[0]) if entry else 0
        sent["pipeline"] += 0 if mesh.last_stage else _nbytes(outputs)
        upstream = [torch.empty_like(x) if x is not None and x.is_floating_point() else None for x in outputs]
        shapes = [None if x is None else (x.shape, x.dtype) for x in outputs]
        del outputs
        sent["pipeline"] += _nbytes(tape.backward(upstream)) * tape.below
        del tape, upstream
        passing = memory.peak - fixed + received + (kept + received) * (mesh.pipeline.size - 1 - mesh.pipeline.index)
        traffic, memory.peak = {f"sequence of {work.context:,} tokens": _taken(sent)}, memory.now
        found = adapter.gradients(model.ops, gradients.values(dict.fromkeys(adapter.flat, 1.0)))
        stepping, traffic["update"] = memory.peak - fixed + _nbytes(found.values()), _taken(sent)
    sums, masters = _nbytes(gradients.total), _nbytes(adapter.flat.values())
    parts = {"adapter and optimizer": fixed - sums + 2 * masters, "gradient sums": sums}
    passed = [each and torch.empty(each[0], dtype=each[1], device=model.device) for each in shapes]
    budget = Budget({"weights": _weights(model), **parts, "activations": max(passing, stepping)}, traffic)
    return budget, (passed, learns)
