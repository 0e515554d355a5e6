"""What the Gluon kernels share: layouts, copies to shared memory, and the barriers between warp groups."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

# These were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
load_async = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
load_bulk = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))  # for two warp groups


@gluon.jit
def copy_rows(target: gl.shared_memory_descriptor, source: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr) -> None:
    """Start to gather rows. Those that are -1 become zeros."""
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    pointers = (source + rows.to(gl.int64) * STRIDE)[:, None] + columns[None, :]
    load_async(target, pointers, (rows >= 0)[:, None])
