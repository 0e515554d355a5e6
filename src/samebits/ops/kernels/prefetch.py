"""The start of each row of a weight is asked into L2 while the kernel before is still running.

This changes no value, even if that kernel is writing the weight. More than a few MB would hold up its reads.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from samebits.ops.coded import Weight

BUDGET = 4 << 20
LINE = tl.constexpr(128)


class Wanted(NamedTuple):
    """A stack of matrices as one kernel argument."""

    data: Tensor
    rows: int  # of a matrix
    width: int  # in bytes
    budget: int  # bytes, for all programs together


def wanted(weight: Weight, rows: int) -> Wanted:
    """Nothing if so many rows meet the weight that reading it does not matter."""
    data = weight if isinstance(weight, Tensor) else weight.tensors()[0]
    budget = BUDGET if rows <= 256 and data.is_contiguous() else 0
    return Wanted(data, data.shape[1], data.shape[2] * data.itemsize, budget)


@triton.jit
def prefetch(of: Wanted, matrix: tl.tensor, part: tl.tensor, parts: tl.tensor, lanes: tl.tensor) -> None:
    """One of some equal parts of a matrix. It goes before `begin()`."""
    if cuda_capability_geq(9, 0):
        share = tl.cdiv(of.rows, parts)
        lines = tl.minimum(of.width, of.budget // (tl.num_programs(0) * tl.num_programs(1)) // share) // LINE
        count = tl.minimum(share, of.rows - part * share) * lines
        start = of.data.to(tl.pointer_type(tl.uint8)) + (tl.cast(matrix, tl.int64) * of.rows + part * share) * of.width
        for first in range(0, count, lanes.shape[0]):
            line = tl.minimum(first + lanes, count - 1)
            at = start + line // lines * of.width + line % lines * LINE
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, False, 1)
