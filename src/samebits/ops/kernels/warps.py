"""What the Gluon kernels share: layouts, copies to shared memory, and the barriers between warp groups."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# These were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
load_async = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
load_bulk = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))  # for two warp groups
GATHER = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # for one


def descriptor(x: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(
        x, list(block), gl.NVMMASharedLayout(min(128, block[1] * x.itemsize), 8 * x.itemsize)
    )


@gluon.constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Of one warp group's product of 16-bit operands."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def copy_rows(target: gl.shared_memory_descriptor, source: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr) -> None:
    """Start to gather rows. Those that are -1 become zeros."""
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    pointers = (source + rows.to(gl.int64) * STRIDE)[:, None] + columns[None, :]
    load_async(target, pointers, (rows >= 0)[:, None])


@gluon.jit
def barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(COUNT):
        mbarrier.init(made.index(each), ARRIVALS)
    hopper.fence_async_shared()
    return made


@gluon.jit
def arrive(at: gl.shared_memory_descriptor) -> None:
    """Once for the whole warp group."""
    barrier()
    mbarrier.arrive(at)


@gluon.jit
def filled(at: gl.shared_memory_descriptor) -> None:
    """Arrive when the copies that the warp group has started have landed."""
    hopper.async_copy.mbarrier_arrive(at)
    arrive(at)


@gluon.jit
def shared_ones(KEYS: tl.constexpr, DTYPE: tl.constexpr) -> gl.shared_memory_descriptor:
    """The right operand of `partials.add_mass`, transposed."""
    return gl.allocate_shared_memory(DTYPE, [8, KEYS], SHARED, gl.full([8, KEYS], 1.0, DTYPE, GATHER))


@gluon.jit
def start_mass(weights: tl.tensor, ones: gl.shared_memory_descriptor, mass: tl.tensor) -> tl.tensor:
    """`partials.add_mass`, left running."""
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, mass.type.layout, 2))
    return hopper.warpgroup_mma(weights, ones.permute((1, 0)), mass, is_async=True)


@gluon.constexpr_function
def adjacent(columns: int, third: int, lanes: list[int]) -> gl.DistributedLinearLayout:
    """64 rows of sums, with these bits of the column in a thread's third register and in a quad's lanes."""
    registers = [[0, bit] for bit in (1, 2, third, 32, 64, 128) if bit < columns]
    bases = [*registers, [8, 0]], [*([0, bit] for bit in lanes), [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(*bases, [], [64, columns])


@gluon.jit
def store_rows(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    sums: tl.tensor,
    STRIDE: tl.constexpr,
    SHUFFLED: tl.constexpr = False,
) -> None:
    """A thread gets 8 adjacent columns by two shuffles, or has them if the sums are `SHUFFLED`.

    In one go, the compiler would use shared memory.
    """
    STORED: gl.constexpr = adjacent(sums.shape[1], 4, [8, 16])
    values = gl.convert_layout(
        sums if SHUFFLED else gl.convert_layout(sums, adjacent(sums.shape[1], 16, [8, 4])), STORED
    )
    rows, live = gl.convert_layout(rows, gl.SliceLayout(1, STORED)), gl.convert_layout(live, gl.SliceLayout(1, STORED))
    pointers = (
        out + rows.to(gl.int64)[:, None] * STRIDE + gl.arange(0, sums.shape[1], gl.SliceLayout(0, STORED))[None, :]
    )
    gl.store(pointers, values, mask=live[:, None], cache_modifier=".cs" if SHUFFLED else "")


@gluon.constexpr_function
def by_rows(rows: int, columns: int) -> gl.BlockedLayout:
    """Each of 128 threads has a row, or half of one."""
    return gl.BlockedLayout([1, columns * rows // 128], [32, 1], [rows // 32, 128 // rows], [1, 0])
