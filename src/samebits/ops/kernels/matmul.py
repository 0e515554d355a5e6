"""The linear layer."""


import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops.kernels.launch import Source, aligned, begin, cdiv, chip, half_precision, launch
from samebits.ops.kernels.product import Tiles, multiply, place, write
from samebits.ops.matmul import Gate

TILINGS = (Tiles(16, 32, 256, 2, 5), Tiles(64, 64, 128, 4, 5, True), Tiles(128, 256, 64, 8, 3, True))


def choose_tiles(rows: int, outputs: int) -> Tiles:
    return TILINGS[0 if rows <= 16 else 1 if rows <= 512 else 2]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Gate | None,
    fp32: bool,
    tiles: Tiles | None = None,
    persistent: bool = False,
    bulk_out: bool = False,
) -> Tensor:
    x, weight = half_precision(x), half_precision(weight)
    (rows, depth), columns = x.shape, len(weight) // (1 if gate is None else 2)
    out = x.new_empty(rows, columns, dtype=torch.float32 if fp32 else x.dtype)
    if rows == 0:
        return out
    tiles = (tiles or choose_tiles(rows, len(weight))).fitted()
    programs = cdiv(rows, tiles.m) * cdiv(columns, tiles.columns(gate))
    launch(
        _linear,
        (min(programs, chip().cores) if persistent else programs,),
        TensorDescriptor.from_tensor(x, [tiles.m, tiles.k]) if tiles.bulk else x,
        tiles.weight(weight, gate),
        None if bias is None else aligned(bias),
        TensorDescriptor.from_tensor(out, [tiles.m, tiles.columns(gate)]) if bulk_out else out,
        rows,
        columns,
        depth,
        PERSISTENT=persistent,
        **tiles.options(depth, gate),
    )
    return out


@triton.jit(do_not_specialize=["M"])
def _linear(
    x: "Source",
    w: "Source",
    bias: tl.tensor,
    out: "Source",
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    PERSISTENT: tl.constexpr,
    GATE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> None:
    begin()
    COLUMNS: tl.constexpr = BN if GATE is None else BN // 2
    DTYPE: tl.constexpr = out.dtype if isinstance(out, tl.tensor_descriptor) else out.dtype.element_ty
    down, across = tl.cdiv(M, BM), tl.cdiv(N, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=PERSISTENT):
        m, n = place(tile, down, across)
        rows = m * BM + tl.arange(0, BM)
        at = m * BM if isinstance(x, tl.tensor_descriptor) else rows
        y = multiply(x, at, rows < M, w, 0, n * COLUMNS, N, K, bias, DTYPE, GATE, BN, BK, RAGGED_K)
        if isinstance(out, tl.tensor_descriptor):
            out.store([m * BM, n * COLUMNS], y.to(DTYPE))
        else:
            write(out, rows, rows < M, n * COLUMNS, N, y)
