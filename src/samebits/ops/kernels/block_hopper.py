"""Block-sparse attention's prefill on Hopper, for blocks and heads of 128. Its partials are `shuffled`.

It gives the bits of `block_sparse`. Queries are gathered two tiles ahead and multiplied from registers, and partials
are stored as the tensor cores leave them, so that a tile never waits for memory.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from samebits.ops.kernels.latent_operands import shuffled
from samebits.ops.kernels.launch import begin
from samebits.ops.kernels.partials import finish, weigh
from samebits.ops.kernels.warps import _adjacent, GATHER, MASS, SHARED, add_mass, barrier, copy_rows, sums_layout

SIZE, ROWS = gl.constexpr(128), gl.constexpr(64)
SUMS, TOTAL = gl.constexpr(sums_layout(128)), gl.constexpr(sums_layout(8))
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
STORED = gl.constexpr(_adjacent(128, 4, [8, 16]))
UNUSED = gl.constexpr(2**31 - 1)
MODE = gl.constexpr(0)
EARLY = gl.constexpr(1)


@gluon.jit
def _entries(values: tl.tensor, tile: tl.tensor, stop: tl.tensor, GROUP: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """For each row of a tile, or -1."""
    lanes = gl.arange(0, ROWS, LAYOUT)
    live = (tile + lanes // GROUP < stop) & (lanes < ROWS // GROUP * GROUP)
    return gl.load(values + tile + lanes // GROUP, mask=live, other=-1).to(gl.int32)


@gluon.jit
def _request(target: gl.shared_memory_descriptor, q: tl.tensor, entries: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr) -> None:
    heads = gl.arange(0, ROWS, entries.type.layout) % GROUP
    copy_rows(target, q, gl.where(entries >= 0, (entries.to(gl.uint32) // COUNT).to(gl.int32) * GROUP + heads, -1), SIZE)
    hopper.async_copy.commit_group()


@gluon.jit
def _take(queries: gl.shared_memory_descriptor, q: tl.tensor, entries: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """A tile of queries, whose buffer then goes to those of `entries`."""
    hopper.async_copy.wait_group(1)
    barrier()
    left = queries.load(LEFT)
    barrier()
    _request(queries, q, entries, COUNT, GROUP)
    return left


@gluon.jit(do_not_specialize=["entries"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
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
    begin()
    DTYPE: gl.constexpr = q.dtype.element_ty
    STEP: gl.constexpr = ROWS // GROUP
    GATHERED: gl.constexpr = gl.SliceLayout(1, GATHER)
    base = gl.program_id(0) * SHARE
    share = base + gl.arange(0, SHARE, gl.BlockedLayout([SHARE // 32], [32], [4], [0]))
    mine = gl.load(reaches + share, mask=share < entries, other=UNUSED)
    first, used = base, base + gl.sum((mine != UNUSED).to(gl.int32), 0)
    keys, values = gl.allocate_shared_memory(DTYPE, [SIZE, SIZE], SHARED), gl.allocate_shared_memory(DTYPE, [SIZE, SIZE], SHARED)
    queries = gl.allocate_shared_memory(DTYPE, [2, ROWS, SIZE], SHARED)
    ones = gl.allocate_shared_memory(DTYPE, [8, SIZE], SHARED, gl.full([8, SIZE], 1.0, DTYPE, GATHER))
    zeros = gl.zeros([ROWS, SIZE], gl.float32, SUMS)
    while first < used:
        row = gl.min(gl.where(share >= first, mine, UNUSED), 0) // SIZE * SIZE
        stop, whole = base + gl.sum((mine < row + SIZE).to(gl.int32), 0), base + gl.sum((mine < row + SIZE - 1).to(gl.int32), 0)
        rows = row + gl.arange(0, SIZE, GATHERED)
        rows = gl.where(rows <= gl.max(gl.where(mine < row + SIZE, mine, 0), 0), rows, -1)
        one, two = _entries(order, first, stop, GROUP, GATHERED), _entries(order, first + STEP, stop, GROUP, GATHERED)
        ahead = _entries(order, first + 2 * STEP, stop, GROUP, GATHERED)
        hopper.async_copy.wait_group(0)
        barrier()
        copy_rows(keys, k, rows, SIZE)
        copy_rows(values, v, rows, SIZE)
        _request(queries.index(0), q, one, COUNT, GROUP)
        _request(queries.index(1), q, two, COUNT, GROUP)
        hopper.async_copy.wait_group(1)
        hopper.fence_async_shared()
        slot, scores = 0, zeros
        if EARLY:
            left = _take(queries.index(0), q, ahead, COUNT, GROUP)
            ahead, slot = _entries(order, first + 3 * STEP, stop, GROUP, GATHERED), 1
            scores = hopper.warpgroup_mma(left, keys.permute((1, 0)), zeros, use_acc=False)
        for tile in range(first, stop, STEP):
            own = _entries(order, tile, stop, GROUP, gl.SliceLayout(1, SUMS))
            later = _entries(order, tile + (3 + EARLY) * STEP, stop, GROUP, GATHERED)
            if not EARLY:
                left = _take(queries.index(slot), q, ahead, COUNT, GROUP)
                scores = hopper.warpgroup_mma(left, keys.permute((1, 0)), zeros, use_acc=False)
            if tile < whole:
                reach = _entries(reaches, tile, stop, GROUP, gl.SliceLayout(1, SUMS)) & SIZE - 1
                scores = gl.where(gl.arange(0, SIZE, gl.SliceLayout(0, SUMS))[None, :] <= reach[:, None], scores, -float("inf"))
            top, p, _ = weigh(gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SUMS)), scores, None, scale, DTYPE)
            weights = gl.convert_layout(p, LEFT)
            if MODE == 1:
                mass = add_mass(weights, gl.zeros([ROWS, 8], gl.float32, MASS), gl.full([ROWS, 1], 1.0, gl.float32, MASS))
            else:
                mass = hopper.warpgroup_mma(gl.convert_layout(p, gl.DotOperandLayout(0, TOTAL, 2)), ones.permute((1, 0)), gl.zeros([ROWS, 8], gl.float32, TOTAL), use_acc=False, is_async=True)
            out = hopper.warpgroup_mma(weights, values, zeros, use_acc=False, is_async=True)
            if EARLY:
                left = _take(queries.index(slot), q, ahead, COUNT, GROUP)
                running = hopper.warpgroup_mma(left, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
            if MODE == 1:
                out, _ = hopper.warpgroup_mma_wait(EARLY, (out, weights))
            else:
                mass, out, _ = hopper.warpgroup_mma_wait(EARLY, (mass, out, weights))
            partial, log_sum = finish(top, gl.convert_layout(gl.max(mass, 1), top.type.layout), out, DTYPE)
            target = own.to(gl.int64) * GROUP + gl.arange(0, ROWS, own.type.layout) % GROUP
            gl.store(sums + target, log_sum, mask=own >= 0)
            partial = gl.convert_layout(shuffled(partial), STORED, assert_trivial=True)
            target = gl.convert_layout(target, gl.SliceLayout(1, partial.type.layout), assert_trivial=True)[:, None]
            channels = gl.arange(0, SIZE, gl.SliceLayout(0, partial.type.layout))[None, :]
            gl.store(partials + target * SIZE + channels, partial, mask=target >= 0, cache_modifier=".cs")
            if EARLY:
                scores, _ = hopper.warpgroup_mma_wait(0, (running, left))
            ahead, slot = later, slot ^ 1
        first = stop
    hopper.async_copy.wait_group(0)
    if used < base + SHARE:
        unused = (share >= used) & (share < entries)
        targets = gl.load(order + share, mask=unused, other=0) * GROUP
        for head in range(GROUP):
            gl.store(sums + targets + head, -float("inf"), mask=unused)
