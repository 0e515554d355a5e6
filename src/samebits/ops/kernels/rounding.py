"""Inputs that are rounded to FP8, by the kernel that makes them or by one of their own."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.formats import Packed
from samebits.ops.kernels.formats import Stored, stored, write_rows
from samebits.ops.kernels.launch import begin, cdiv, constant, launch, program, strided
from samebits.ops.rounding import Rounded


def target(emit: Rounded | None) -> Stored | None:
    if emit is None or isinstance(emit.rows, Packed):
        return emit and stored(emit.rows)
    _, group, scale, _ = emit.rounding.format
    return stored(emit.rows)._replace(group=constant(group), rounded_up=constant(scale != "fp32"))


@triton.jit
def emit(into: Stored, first: tl.tensor, values: tl.tensor, DTYPE: tl.constexpr) -> None:
    """Round some columns of the program's row, from `first` on, as they are stored in `DTYPE`."""
    if into is not None:
        rows = program(0) + tl.zeros((1,), tl.int64)
        write_rows(into, rows, rows >= 0, values.to(DTYPE).to(tl.float32)[None, :], first)


def fill(x: Tensor, into: Rounded) -> None:
    x = strided(x)
    launch(_fill, (len(x), cdiv(x.shape[1], 2048)), x, target(into), x.stride(0), BLOCK=2048)


@triton.jit
def _fill(x: tl.tensor, into: Stored, stride: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    emit(
        into, first, tl.load(x + program(0) * stride + columns, mask=columns < into.body, other=0.0), x.dtype.element_ty
    )
