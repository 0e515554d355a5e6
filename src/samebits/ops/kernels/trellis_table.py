"""`trellis_inner` on Hopper for a codebook that is looked up. The sums and their bits are the same.

A program copies the table to shared memory once, and then takes tiles in turn. It is in Gluon because Triton lets a
kernel set no shared memory aside. Neither can index it, so it is read by address.
"""

from typing import Any

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from samebits.ops.kernels.launch import begin, chip, launch
from samebits.ops.kernels.pairs import pairs_at
from samebits.ops.kernels.trellis_decode import Codes, inner_values, places, spread_places, words_of
from samebits.ops.kernels.trellis_rows import ROUTES, part_of
from samebits.ops.kernels.warps import COPY, SHARED, barrier, copy_rows

WARPS = 8
COLUMNS = gl.constexpr(128)
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))
LISTS = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [WARPS, 1], [1, 0]))
_COPY = gl.constexpr("cp.async.cg.shared.global [$1], [$2], 16; mov.b32 $0, 0;")
_REPEAT = gl.constexpr("st.shared.v4.b32 [$1], {$2, $2, $2, $2}; mov.b32 $0, 0;")


def multiply(pieces: int, *operands: Any, **options: Any) -> None:
    """There is a piece for each tile of rows, run of columns and segment."""
    few = {"maxnreg": 80} if options["BM"] <= 16 else {}  # three programs then fit on a core
    launch(_looked_up, (min(pieces, 6 * chip().cores),), *operands, **options, **few, warps=WARPS)


@gluon.jit
def _table() -> tl.tensor:
    """The start of shared memory, where Gluon puts a kernel's largest buffer."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.uint32, is_pure=False, pack=1)


@gluon.jit
def _copy_table(codes: Codes) -> None:
    """At 2 bits, the compact table is spread as `spread_places` has it."""
    if codes.entries == 4096 and codes.length == 4:
        offsets = gl.arange(0, 4096, THREADS) * 16
        word = gl.zeros([4096], gl.uint32, THREADS)
        for top in gl.static_range(4):
            word |= gl.load(codes.table + top * 1024 + offsets // 64).to(gl.uint32) << 8 * top
        gl.inline_asm_elementwise(_REPEAT, "=r,r,r", [_table() + offsets, word], gl.int32, False, 1)
    else:
        offsets = gl.arange(0, codes.entries // 16, THREADS) * 16
        gl.inline_asm_elementwise(_COPY, "=r,r,l", [_table() + offsets, codes.table + offsets], gl.int32, False, 1)


@gluon.jit
def _chain(
    stages: gl.shared_memory_descriptor,
    x: tl.tensor,
    rows: tl.tensor,
    codes: Codes,
    matrix: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Over the blocks from `start` to `stop` of `rows`, which count in blocks. Each is asked for one step ahead."""
    LAST: gl.constexpr = stages.shape[0] - 1
    thread, total = gl.arange(0, 2 * COLUMNS, THREADS), gl.zeros([COLUMNS, rows.shape[0]], gl.float32, LAYOUT)
    ahead = words_of(codes, matrix, column, start, thread)
    barrier()
    copy_rows(stages.index(LAST - (start & 1)), x + start * 128, rows, 128)
    for block in range(start, stop):
        hopper.async_copy.commit_group()
        hopper.async_copy.wait_group(0)
        hopper.fence_async_shared()
        words, later = ahead, gl.minimum(block + 1, stop - 1)
        ahead = words_of(codes, matrix, column, later, thread)  # ptxas would put these off, but not past a barrier
        barrier()
        if later > block:
            copy_rows(stages.index(LAST - (later & 1)), x + later * 128, rows, 128)
        if codes.entries == 4096 and codes.length == 4:
            p = _table() + spread_places(codes, words, thread)
        else:
            p = places(codes, _table(), words)
        tile = gl.convert_layout(inner_values(codes, p, False), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
        running = hopper.warpgroup_mma(tile, stages.index(LAST - (block & 1)).permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, (running, tile))[0]
    return total


@gluon.jit(do_not_specialize=[*ROUTES, "length", "terms"])
def _looked_up(
    x: tl.tensor,
    codes: Codes,
    sums: tl.tensor,
    starts: tl.tuple,
    scale: tl.tensor,
    length: tl.tensor,
    terms: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    SLOTS: tl.constexpr,
    BM: tl.constexpr,
    MERGE: tl.constexpr,
) -> None:
    PARTS: gl.constexpr = len(starts) - 1
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, BM, 16])
    # The table, and then two stages of rows.
    BYTES: gl.constexpr = 65536 if codes.length == 4 else codes.entries
    stages = gl.allocate_shared_memory(gl.float16, [(BYTES + 256 * BM - 1) // (256 * BM) + 2, BM, 128], SHARED)
    _copy_table(codes)  # no kernel writes it
    begin()
    N, lanes = starts[PARTS], gl.arange(0, BM, gl.SliceLayout(1, LISTS))
    across = N // COLUMNS
    for index in range(gl.program_id(0), tiles * terms * across, gl.num_programs(0)):
        tile, term, column = index // (terms * across), index // across % terms, index % across * COLUMNS
        if ids is None:
            expert, pairs = tile * 0, gl.where(tile * BM + lanes < rows, tile * BM + lanes, -1)
        else:
            slots = gl.arange(0, 1 << (SLOTS - 1).bit_length(), gl.SliceLayout(0, LISTS))
            expert, pairs, _ = pairs_at(tile, ids, order, work, rows, lanes, slots, SLOTS)
        if (expert >= first) & (expert < stop):
            own = gl.where(pairs < 0, -1, (pairs.to(gl.int64) * PARTS + part_of(starts, column)) * codes.blocks)
            where = stages, x, gl.convert_layout(own, gl.SliceLayout(1, COPY))
            if MERGE:
                total = gl.zeros([COLUMNS, BM], gl.float32, LAYOUT)
                for k in range(0, codes.blocks, length):
                    total += _chain(
                        *where, codes, expert - first, column, k, gl.minimum(k + length, codes.blocks), LAYOUT
                    )
            else:
                k = term * length
                total = _chain(*where, codes, expert - first, column, k, gl.minimum(k + length, codes.blocks), LAYOUT)
            targets = gl.convert_layout(pairs, gl.SliceLayout(0, LAYOUT))[None, :]
            columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None]
            at = sums + (term.to(gl.int64) * rows * SLOTS + targets) * N + columns
            gl.store(at, (total * scale).to(sums.dtype.element_ty), mask=targets >= 0)
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)
