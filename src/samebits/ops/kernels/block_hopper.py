"""Block-sparse attention's prefill on Hopper, for blocks and heads of 128. Its partials are `shuffled`.

It gives the bits of `block_sparse`. Queries are gathered two tiles ahead and multiplied from registers, and partials
are stored as the tensor cores leave them, so that a tile never waits for memory.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.launch import begin
from samebits.ops.kernels.partials import finish, shuffled, weigh
from samebits.ops.kernels.warps import (
    GATHER,
    SHARED,
    barrier,
    copy_rows,
    shared_ones,
    start_mass,
    store_rows,
    sums_layout,
)

SIZE, ROWS = gl.constexpr(128), gl.constexpr(64)
SUMS = gl.constexpr(sums_layout(128))
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
LANES, GATHERED = gl.constexpr(gl.SliceLayout(1, SUMS.value)), gl.constexpr(gl.SliceLayout(1, GATHER.value))
UNUSED = gl.constexpr(2**31 - 1)  # the reach of a -1 pick


@gluon.jit
def _entries(
    values: tl.tensor, tile: tl.tensor, stop: tl.tensor, GROUP: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """For each row of a tile, or -1."""
    lanes = gl.arange(0, ROWS, LAYOUT)
    live = (tile + lanes // GROUP < stop) & (lanes < ROWS // GROUP * GROUP)
    return gl.load(values + tile + lanes // GROUP, mask=live, other=-1).to(gl.int32)


@gluon.jit
def _request(
    target: gl.shared_memory_descriptor, q: tl.tensor, entries: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr
) -> None:
    heads = gl.arange(0, ROWS, entries.type.layout) % GROUP
    copy_rows(
        target, q, gl.where(entries >= 0, (entries.to(gl.uint32) // COUNT).to(gl.int32) * GROUP + heads, -1), SIZE
    )
    hopper.async_copy.commit_group()


@gluon.jit
def _take(
    queries: gl.shared_memory_descriptor, q: tl.tensor, entries: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """A tile of queries, whose buffer then goes to those of `entries`."""
    hopper.async_copy.wait_group(1)
    barrier()
    left = queries.load(LEFT)
    barrier()
    _request(queries, q, entries, COUNT, GROUP)
    return left


@gluon.jit
def _below(reaches: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return gl.sum((reaches < limit).to(gl.int32), 0)


@gluon.jit(do_not_specialize=["entries"])
def attend(
    q: tl.tensor,
    k: Stored,
    v: Stored,
    partials: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    reaches: tl.tensor,
    order: tl.tensor,
    entries: tl.tensor,
    COUNT: tl.constexpr,
    SHARE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Each program takes an equal share of the sorted entries, and goes through the blocks in it."""
    begin()
    DTYPE: gl.constexpr = q.dtype.element_ty
    STEP: gl.constexpr = ROWS // GROUP
    keys = gl.allocate_shared_memory(DTYPE, [SIZE, SIZE], SHARED)
    values = gl.allocate_shared_memory(DTYPE, [SIZE, SIZE], SHARED)
    queries, ones = gl.allocate_shared_memory(DTYPE, [2, ROWS, SIZE], SHARED), shared_ones(SIZE, DTYPE)
    zeros, nothing = gl.zeros([ROWS, SIZE], gl.float32, SUMS), gl.full([ROWS], -1e30, gl.float32, LANES)
    base = gl.program_id(0) * SHARE
    share = base + gl.arange(0, SHARE, gl.BlockedLayout([SHARE // 32], [32], [4], [0]))  # each warp has all of it
    mine = gl.load(reaches + share, mask=share < entries, other=UNUSED)
    first, used = base, base + _below(mine, UNUSED)
    while first < used:
        row = gl.min(gl.where(share >= first, mine, UNUSED), 0) // SIZE * SIZE
        stop, unmasked = base + _below(mine, row + SIZE), base + _below(mine, row + SIZE - 1)
        rows = row + gl.arange(0, SIZE, GATHERED)
        rows = gl.where(rows <= gl.max(gl.where(mine < row + SIZE, mine, 0), 0), rows, -1)
        one, two = _entries(order, first, stop, GROUP, GATHERED), _entries(order, first + STEP, stop, GROUP, GATHERED)
        slot, ahead = 0, _entries(order, first + 2 * STEP, stop, GROUP, GATHERED)
        hopper.async_copy.wait_group(0)
        barrier()
        copy_rows(keys, k.data, rows, SIZE)
        copy_rows(values, v.data, rows, SIZE)
        _request(queries.index(0), q, one, COUNT, GROUP)
        _request(queries.index(1), q, two, COUNT, GROUP)
        hopper.async_copy.wait_group(1)
        hopper.fence_async_shared()
        for tile in range(first, stop, STEP):
            own, later = (
                _entries(order, tile, stop, GROUP, LANES),
                _entries(order, tile + 3 * STEP, stop, GROUP, GATHERED),
            )
            left = _take(queries.index(slot), q, ahead, COUNT, GROUP)
            scores = hopper.warpgroup_mma(left, keys.permute((1, 0)), zeros, use_acc=False)
            if tile < unmasked:
                reach = _entries(reaches, tile, stop, GROUP, LANES) & SIZE - 1
                visible = gl.arange(0, SIZE, gl.SliceLayout(0, SUMS))[None, :] <= reach[:, None]
                scores = gl.where(visible, scores, -float("inf"))
            top, p, _ = weigh(nothing, scores, None, scale, DTYPE)
            weights = gl.convert_layout(p, LEFT)
            mass = start_mass(weights, ones, gl.zeros([ROWS, 8], gl.float32, sums_layout(8)))
            out = hopper.warpgroup_mma(weights, values, zeros, use_acc=False, is_async=True)
            mass, out, _ = hopper.warpgroup_mma_wait(0, (mass, out, weights))
            partial, log_sum = finish(top, gl.convert_layout(gl.max(mass, 1), LANES), out, DTYPE)
            targets = own.to(gl.int64) * GROUP + gl.arange(0, ROWS, LANES) % GROUP
            gl.store(sums + targets, log_sum, mask=own >= 0)
            store_rows(partials, targets, own >= 0, shuffled(partial), SIZE, True)
            slot, ahead = slot ^ 1, later
        first = stop
    hopper.async_copy.wait_group(0)
