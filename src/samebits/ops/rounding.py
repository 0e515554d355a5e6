"""Inputs of a product that are rounded to FP8."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import Format, Packed, Rows, pack, planes, unpack


class Rounding(NamedTuple):
    """What a weight wants done to its inputs. Unless `packed`, they are rounded and kept in the model's dtype."""

    format: Format
    packed: bool


class Rounded(NamedTuple):
    """A rounded copy of some rows. An op that takes it as `emit` fills it with its result, in the same launch.

    Gradients pass straight through, by way of the rows themselves.
    """

    rounding: Rounding
    rows: Rows

    @classmethod
    def empty(cls, rounding: Rounding, like: Tensor, width: int) -> "Rounded":
        """For `len(like)` rows in its dtype."""
        if not rounding.packed:
            return cls(rounding, like.new_empty(len(like), width))
        with torch.no_grad():
            return cls(rounding, Packed.empty((len(like), width), rounding.format, like.dtype, like.device))


def check_emit(emit: Rounded | None, rows: int, width: int) -> None:
    require(emit is None or emit.rows.shape == (rows, width), "emit must have the shape of the result")


@with_kernel("rounding.fill")
def fill(x: Tensor, emit: Rounded) -> None:
    with torch.no_grad():
        rounded = pack(x.detach(), emit.rounding.format)
        for target, values in zip(
            planes(emit.rows), planes(rounded if emit.rounding.packed else unpack(rounded)), strict=True
        ):
            target.copy_(values)


def emitted(x: Tensor, emit: Rounded | None) -> Tensor:
    """For the references: `x`, once `emit` is filled with it."""
    if emit is not None:
        fill(x, emit)
    return x


def rounded_as(x: Tensor, rounding: Rounding | None, ready: Rounded | None) -> Rounded | None:
    """`x [rows, K]` under `rounding`, which `ready` may already be."""
    if rounding is None or (ready is not None and ready.rounding == rounding):
        return rounding and ready
    fill(x, ready := Rounded.empty(rounding, x, x.shape[1]))
    return ready
