"""Both stages of `latent_backward_staged` in one kernel for Hopper, for 64 heads and values 512 wide.

A query, its output's gradient and one tile of keys fill shared memory. The next tile is gathered while the partials,
which need no keys, are made. Weights and the scores' gradients are stored only for the places that get no partials.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from samebits.ops.kernels.latent_operands import Factors, Queries
from samebits.ops.kernels.launch import begin, program
from samebits.ops.kernels.partials import LOG2_E, shuffled
from samebits.ops.kernels.warps import COPY, SHARED, barrier, copy_rows

SEGMENT = gl.constexpr(8192)  # places for one program, which writes its own part of the query's gradient
TILE = gl.constexpr(64)  # heads, keys, and channels in a piece of a row
WIDTH = gl.constexpr(512)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
OUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
HALF = gl.constexpr(32)  # a warp group's heads
NARROW = gl.constexpr(gl.NVMMASharedLayout(64, 16))  # can be cut between the halves
PAIR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))


@gluon.constexpr_function
def _side_by_side(width: int) -> gl.DistributedLinearLayout:
    """What `shuffled` makes of a product's layout, with each thread's registers in order."""
    registers = [[0, 1], [0, 2], [0, 4], *[[0, 32]] * (width // 128), [8, 0]]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0], [0, width // 2]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, width])


@gluon.jit
def _read_query(
    queries: Queries, out: tl.tensor, means: tl.tensor, row: tl.tensor, both: gl.shared_memory_descriptor
) -> None:
    """`both` gets half the heads of `q`, the same of `d_out`, then the other halves."""
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]
    for half in gl.static_range(2):
        heads = half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, COPY))
        copy_rows(both.slice(half * TILE, HALF), queries.q + row * queries.row_stride, heads, queries.head_stride)
    loaded = ()
    for half in gl.static_range(2):
        offsets = (row * TILE + half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, COPY)))[:, None] * WIDTH + columns
        loaded += (gl.load(queries.d_out + offsets), gl.load(out + offsets))  # type: ignore[assignment]
    for half in gl.static_range(2):
        both.slice(half * TILE + HALF, HALF).store(loaded[2 * half])
        mean = gl.sum(loaded[2 * half].to(gl.float32) * loaded[2 * half + 1].to(gl.float32), 1)
        gl.store(means + row * TILE + half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, COPY)), mean)


@gluon.jit
def _gather(keys: tl.tuple, cache: tl.tensor, slots: tl.tensor, TAIL: tl.constexpr) -> None:
    copy_rows(keys[0], cache, slots, WIDTH + TAIL)
    if TAIL > 0:
        copy_rows(keys[1], cache + WIDTH, slots, WIDTH + TAIL)
    hopper.async_copy.commit_group()


@gluon.jit
def _products(
    keys: tl.tuple, both: gl.shared_memory_descriptor, rope: gl.shared_memory_descriptor, TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`[keys, heads]`: the scores and the weights' gradients."""
    pair, rest = gl.zeros([TILE, 2 * TILE], gl.float32, PAIR), gl.zeros([TILE, TILE], gl.float32, SCORES)
    if TAIL > 0:
        rest = hopper.warpgroup_mma(keys[1], rope.permute((1, 0)), rest, use_acc=False, is_async=True)
    pair = hopper.warpgroup_mma(keys[0], both.permute((1, 0)), pair, use_acc=False, is_async=True)
    if TAIL > 0:
        pair, rest = hopper.warpgroup_mma_wait(0, (pair, rest))
    else:
        pair = hopper.warpgroup_mma_wait(0, (pair,))
    scores, d_weights = pair.reshape(TILE, 2, 2, HALF).permute(0, 1, 3, 2).reshape(TILE, TILE, 2).split()
    scores = gl.convert_layout(scores, SCORES)
    return scores + rest if TAIL > 0 else scores, gl.convert_layout(d_weights, SCORES)


@gluon.jit
def _start_partial(factors: tl.tuple, both: gl.shared_memory_descriptor, PIECE: tl.constexpr) -> tl.tensor:
    total = gl.zeros([TILE, 2 * TILE], gl.float32, PAIR)
    for i in gl.static_range(4):
        right = both.slice(PIECE * 2 * TILE, 2 * TILE, 1).slice(i * HALF, HALF)
        left = factors[i % 2].slice(i // 2 * HALF, HALF, 1)
        total = hopper.warpgroup_mma(left, right, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def _store_partial(target: tl.tensor, partial: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr) -> None:
    """Shuffled, a thread's values lie side by side, and need not go through shared memory."""
    values = gl.convert_layout(shuffled(partial.to(target.dtype.element_ty)), _side_by_side(partial.shape[1]))
    places = gl.arange(0, TILE, gl.SliceLayout(1, values.type.layout))[:, None]
    columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(target + places * STRIDE + columns, values, mask=places < count, cache_modifier=".cs")


@gluon.jit
def _store_tile(target: tl.tensor, tile: gl.shared_memory_descriptor, count: tl.tensor) -> None:
    rows = gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY))[None, :]
    gl.store(target + rows * tile.shape[1] + columns, tile.load(COPY), mask=rows < count)


@gluon.jit(do_not_specialize=["low"])
def differentiate(
    queries: Queries,
    cache: tl.tensor,
    second: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    factors: Factors,
    dq: tl.tensor,
    dq_rope: tl.tensor,
    partials: tl.tensor,
    low: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    means: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SEGMENTED: tl.constexpr,
) -> None:
    begin()
    DTYPE: gl.constexpr = dq.dtype.element_ty
    TAIL: gl.constexpr = queries.tail
    local, row, first, count, part = program(0), low + program(0), 0, gl.load(counts + program(0)), program(0)
    if SEGMENTED:
        first, part = gl.program_id(1) * SEGMENT, program(1) * gl.num_programs(0) + local
        count = gl.minimum(count, first + SEGMENT)
    both = gl.allocate_shared_memory(DTYPE, [2 * TILE, WIDTH], SHARED)
    body = gl.allocate_shared_memory(DTYPE, [TILE, WIDTH], SHARED)
    d_scores = gl.allocate_shared_memory(DTYPE, [TILE, TILE], NARROW)
    weights = gl.allocate_shared_memory(DTYPE, [TILE, TILE], NARROW)
    tail = gl.allocate_shared_memory(DTYPE, [TILE, TILE], NARROW) if TAIL else body
    rope = gl.allocate_shared_memory(DTYPE, [TILE, TILE], NARROW) if TAIL else body
    copied = gl.arange(0, TILE, gl.SliceLayout(1, COPY))
    listed += local * factors.length
    slots = gl.load(listed + first + copied, mask=first + copied < factors.length, other=-1)
    if TAIL:
        copy_rows(rope, queries.q_rope + row * queries.rope_row_stride, copied, queries.rope_head_stride)
    _gather((body, tail), gl.where(first < WINDOW, cache, second), slots, TAIL)
    _read_query(queries, out, means, row, both)
    hopper.async_copy.commit_group()
    barrier()
    heads, places = gl.arange(0, TILE, gl.SliceLayout(0, SCORES)), gl.arange(0, TILE, gl.SliceLayout(1, SCORES))
    log_sum, mean = gl.load(lse + row * TILE + heads)[None, :] * LOG2_E, gl.load(means + row * TILE + heads)[None, :]
    total, rope_total = gl.zeros([TILE, WIDTH], gl.float32, OUT), gl.zeros([TILE, TILE], gl.float32, SCORES)

    # One loop for the places that get no partials, and one for those that do.
    for SCATTERED in gl.static_range(0 if WINDOW > 0 or partials is None else 1, 1 if partials is None else 2):
        for index in range(first + WINDOW * SCATTERED, count if SCATTERED or partials is None else WINDOW, TILE):
            used = gl.load(listed + index + places, mask=index + places < count, other=-1)[:, None] >= 0
            slots = gl.load(listed + index + TILE + copied, mask=index + TILE + copied < count, other=-1)
            hopper.async_copy.wait_group(0)
            hopper.fence_async_shared()
            barrier()
            scores, d_weights = _products((body, tail), both, rope, TAIL)
            p = gl.exp2(gl.fma(scores, scale * LOG2_E, -log_sum))
            weights.store(gl.where(used, p, 0.0).to(DTYPE))
            d_scores.store(gl.where(used, p * (d_weights - mean) * scale, 0.0).to(DTYPE))
            hopper.fence_async_shared()
            barrier()
            total = hopper.warpgroup_mma(d_scores.permute((1, 0)), body, total, is_async=True)
            if TAIL:
                rope_total = hopper.warpgroup_mma(d_scores.permute((1, 0)), tail, rope_total, is_async=True)
            if not SCATTERED:
                _store_tile(factors.d_scores + (local * factors.length + index) * TILE, d_scores, count - index)
                _store_tile(factors.weights + (local * factors.length + index) * TILE, weights, count - index)
            if TAIL:
                total, rope_total = hopper.warpgroup_mma_wait(0, (total, rope_total))
            else:
                total = hopper.warpgroup_mma_wait(0, (total,))
            barrier()
            if SCATTERED:
                partial = _start_partial((d_scores, weights), both, 0)
            _gather((body, tail), gl.where(index + TILE < WINDOW, cache, second), slots, TAIL)
            if SCATTERED:
                target = partials + (local * (factors.length - WINDOW) + index - WINDOW) * (WIDTH + TAIL)
                for piece in gl.static_range(4):
                    done = hopper.warpgroup_mma_wait(0, (partial,))
                    _store_partial(target + piece * 2 * TILE, done, count - index, WIDTH + TAIL)
                    if piece < 3:
                        partial = _start_partial((d_scores, weights), both, piece + 1)
                if TAIL:
                    rest = hopper.warpgroup_mma(d_scores, rope, gl.zeros_like(scores), use_acc=False)
                    _store_partial(target + WIDTH, rest, count - index, WIDTH + TAIL)

    hopper.async_copy.wait_group(0)
    barrier()
    body.store(total.to(DTYPE))
    _store_tile(dq + part * TILE * WIDTH, body, TILE)
    if TAIL:
        tail.store(rope_total.to(DTYPE))
        _store_tile(dq_rope + part * TILE * TILE, tail, TILE)
