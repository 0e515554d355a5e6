"""The linear layer."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops.activation import Gate
from samebits.ops.coded import Weight
from samebits.ops.kernels import short, tall
from samebits.ops.kernels.launch import Source, aligned, begin, cdiv, chip, launch, operand, program
from samebits.ops.kernels.prefetch import Wanted, prefetch, wanted
from samebits.ops.kernels.product import first_row, multiply, place, write
from samebits.ops.kernels.scaled import Scales
from samebits.ops.kernels.tiles import Adapted, Tiles, adapted, coded_tiles, operands, shrink_tiles
from samebits.ops.lora import Lora
from samebits.ops.quantized import Quantized
from samebits.ops.rounding import Rounded

# For up to 8 and up to 16 rows: narrow tiles keep every core reading.
THIN = {
    8: (Tiles(8, 8, 512, 2, 4), Tiles(8, 32, 256, 4, 4), Tiles(8, 64, 128, 4, 4)),
    16: (Tiles(16, 16, 512, 2, 4), Tiles(16, 32, 256, 4, 4), Tiles(16, 64, 128, 4, 4)),
}
# For more, with the time that one tile takes on a busy H100, in microseconds for each 1,024 of K.
WIDE = {
    Tiles(64, 32, 256, 4, 4, True): 2.0,
    Tiles(64, 64, 128, 4, 6, True): 2.9,
    Tiles(64, 128, 128, 4, 4, True): 4.2,
    Tiles(128, 128, 64, 8, 6, True): 6.2,
    Tiles(128, 256, 64, 8, 3, True): 11.0,
}
TILINGS = (*THIN[8], *THIN[16], *WIDE)
# For LoRA's first factor, while each tile has a core.
LOW_RANK = Tiles(16, 16, 512, 4, 4)


@functools.lru_cache(maxsize=1024)
def choose_tiles(rows: int, outputs: int, cores: int) -> Tiles:
    if rows <= 16:
        return THIN[8 if rows <= 8 else 16][0 if outputs <= 16 * cores else 1 if outputs <= 64 * cores else 2]
    return min(WIDE, key=lambda tiles: cdiv(cdiv(rows, tiles.m) * cdiv(outputs, tiles.n), cores) * WIDE[tiles])


def _coded_rows(rows: int, outputs: int, cores: int) -> int:
    """The tallest tile that still gives most cores one."""
    fitting = (
        height
        for height in (128, 64, 32)
        if 2 * rows > height and 4 * cdiv(rows, height) * cdiv(outputs, 128) > 3 * cores
    )
    return next(fitting, 16 if rows <= 16 else 32)


def _is_tall(rows: int, outputs: int, fp8: bool) -> bool:
    """Whether there are enough tall tiles to be quicker, though they may leave cores idle."""
    return rows > 128 and (2 if fp8 else 3) * cdiv(rows, 256) * cdiv(outputs, 128) > chip().cores


def product(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    gate: Gate | None,
    fp32: bool,
    lora: Lora | None,
    shrunk: Tensor | None,
    transposed: bool,
    rounded: Rounded | None = None,
    tiles: Tiles | None = None,
) -> Tensor:
    (rows, groups, _), outputs = x.shape, weight.shape[1 + transposed]
    out = x.new_empty(rows, groups, outputs // (1 if gate is None else 2), dtype=torch.float32 if fp32 else x.dtype)
    source, scales = operands(operand(x), weight, rounded)
    if isinstance(weight, Quantized) and scales:
        if tiles is None and not transposed and len(x) and short.takes(source, weight):
            short.multiply(source[:, 0], weight, scales, bias, adapted(lora, shrunk), out[:, 0])
            return out
        if tiles is None and tall.takes(source, weight) and _is_tall(rows, outputs, source.itemsize == 1):
            tall.multiply(source[:, 0], weight, scales, bias, adapted(lora, shrunk), out[:, 0], transposed)
            return out
        tiles = tiles or coded_tiles(_coded_rows(rows, outputs, chip().cores), weight, transposed)
    else:
        tiles = (tiles or choose_tiles(max(rows, 64 * transposed), groups * outputs, chip().cores)).fitted()
    _launch(
        source,
        tiles.weight(weight, gate, transposed),
        scales,
        bias,
        adapted(lora, shrunk),
        out,
        gate,
        transposed,
        tiles,
        None if transposed else wanted(weight, rows),
    )
    return out


def shrink(x: Tensor, lora: Lora, transposed: bool = False, fp32: bool = False) -> Tensor:
    out = x.new_empty(*x.shape[:2], lora.rank, dtype=torch.float32 if fp32 else x.dtype)
    rows = 16 if len(x) <= 16 else 32 if out.numel() <= 128 * 64 * chip().cores else 128
    few = cdiv(len(x), LOW_RANK.m) * x.shape[1] * cdiv(lora.rank, LOW_RANK.n) <= chip().cores
    tiles = LOW_RANK.fitted() if few else shrink_tiles(rows, lora.rank)
    _launch(operand(x), None, None, None, adapted(lora, out), out, None, transposed, tiles)
    return out


def _launch(
    x: Tensor,
    weight: Tensor | TensorDescriptor | None,
    scales: Scales | None,
    bias: Tensor | None,
    lora: Adapted | None,
    out: Tensor,
    gate: Gate | None,
    transposed: bool,
    tiles: Tiles,
    early: Wanted | None = None,
) -> None:
    (rows, groups, depth), columns = x.shape, out.shape[2]
    launch(
        _linear,
        (cdiv(rows, tiles.m) * cdiv(columns, tiles.columns(gate)), groups),
        *(tiles.input(x), weight, scales, early, None if bias is None else aligned(bias), lora, out),
        *(rows, columns, depth, *x.stride()[:2]),
        **tiles.options(depth, gate, transposed),
    )


@triton.jit(do_not_specialize=["M"])
def _linear(
    x: "Source",
    w: "Source",
    scales: Scales,
    early: Wanted,
    bias: tl.tensor,
    lora: Adapted,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    GATE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    if early is not None:
        prefetch(early, tl.program_id(1), tl.program_id(0), tl.num_programs(0), tl.arange(0, 128))
    begin()
    COLUMNS: tl.constexpr = BN if GATE is None else BN // 2
    m, n = place(tl.program_id(0), tl.cdiv(M, BM), tl.cdiv(N, COLUMNS))
    row = first_row(m, M, BM)
    rows, group, column = row + tl.arange(0, BM), tl.program_id(1), n * COLUMNS
    offsets, live = rows.to(tl.int64) * row_stride + program(1) * group_stride, rows < M
    targets = rows.to(tl.int64) * tl.num_programs(1) + group
    y = multiply(
        *(x, (row, group), offsets, live, w, scales, 0, group, column, N, K, bias, lora, rows, targets),
        *(out.dtype.element_ty, GATE, BN, BK, RAGGED_K, TRANSPOSED),
    )
    write(out, targets, live, column, N, y)
