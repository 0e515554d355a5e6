"""Finding the op at which two runs part."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.models import Model
from samebits.ops.formats import planes


def first_difference(model: Model, baseline: Callable[[], Any], other: Callable[[], Any]) -> str | None:
    """The first op in `other` to give a row that the same op never gave in `baseline`.

    Rows are matched by value, so it does not matter how either run batches them.
    """
    known: defaultdict[str, set[int]] = defaultdict(set)
    for name, rows in _trace(model, baseline):
        known[name].update(rows)
    return next((name for name, rows in _trace(model, other) if not known[name].issuperset(rows)), None)


def _trace(model: Model, run: Callable[[], Any]) -> list[tuple[str, list[int]]]:
    calls = []

    def record(op: Any, _: Any, output: Any) -> None:
        outputs = [
            plane
            for each in ([output] if isinstance(output, Tensor) else output or ())
            if each is not None
            for plane in planes(each)
        ]
        if outputs:
            calls.append((op.name, torch.stack([_fingerprints(tensor) for tensor in outputs]).sum(0).tolist()))

    hooks = [op.register_forward_hook(record) for op in model.ops]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _fingerprints(rows: Tensor) -> Tensor:
    words = rows.flatten(1).contiguous()
    words = words.view(torch.int16) if words.is_floating_point() and words.numel() else words
    factors = torch.randint(2**62, words.shape[1:], generator=torch.Generator().manual_seed(0)).to(rows.device)
    return (words * (factors | 1)).sum(1)
