"""What every launch shares: the chip's limits, the compiler's options and the operands' alignment."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq
from triton.runtime import driver

from samebits.ops import limits
from samebits.ops.backend import rehearsing, require

# A pointer or a descriptor. Kernels quote this annotation, as Triton evaluates the others.
Source: TypeAlias = tl.tensor | tl.tensor_descriptor


class Chip(NamedTuple):
    cores: int
    shared: int  # bytes of shared memory for one program
    hopper: bool  # NVIDIA from Hopper on: bulk tensor copies and dependent launches
    wgmma: bool  # Hopper itself


_H100 = Chip(132, 227 * 1024, True, True)


def chip() -> Chip:
    return _H100 if rehearsing.get() else _chip(driver.active.get_current_device())


@functools.cache
def _chip(device: int) -> Chip:
    target = driver.active.get_current_target()
    properties = driver.active.utils.get_device_properties(device)
    hopper = target.backend == "cuda" and target.arch >= 90
    return Chip(properties["multiprocessor_count"], properties["max_shared_mem"], hopper, target.arch == 90)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4, stages: int = 1, **constants: Any) -> None:
    """Launch a kernel that starts with `begin()`.

    The compiler may not contract a multiply and an add, as it would do so in some tilings and not in others.
    """
    if 0 not in grid and not rehearsing.get():
        early = {"launch_pdl": True} if chip().hopper else {}
        kernel[grid](*args, num_warps=warps, num_stages=stages, enable_fp_fusion=False, **early, **constants)


@triton.jit
def begin() -> None:
    """Wait for the kernel before this one, which may still be running, and let the next one start to launch."""
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


def aligned(x: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary. Triton lays out other tensors differently, and so sums them differently."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor) -> Tensor:
    """As `aligned`, but rows may lie apart. Heads that lie outside rows are copied, lest each length compile anew."""
    ready = x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and not any(n * x.itemsize % 16 for n in x.stride()[:-1])
    by_head = x.ndim == 3 and x.shape[1] > 1 and x.stride(1) > x.stride(0) > 0
    return x if ready and not by_head else x.clone(memory_format=torch.contiguous_format)


def half_precision(x: Tensor, layout: Callable[[Tensor], Tensor] = aligned) -> Tensor:
    """An operand for the tensor cores."""
    require(x.dtype in (torch.bfloat16, torch.float16), "the GPU kernels take bfloat16 or float16")
    limits.check_row(x.shape[-1])
    return layout(x)


def operand(x: Tensor) -> Tensor:
    """As `half_precision(x, strided)`, for rows of any width: a gradient has as many columns as a weight has rows."""
    if spare := -x.shape[-1] % 8:
        ready = x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and not any(step % 8 for step in x.stride()[:-1])
        return x if ready else torch.nn.functional.pad(x, (0, spare))[..., :-spare]
    return half_precision(x, strided)


# Triton's cache compares these on every launch, which is quick only if they are the same object.
constant = functools.lru_cache(maxsize=4096, typed=True)(tl.constexpr)


def member(value: Any) -> Any:
    """Triton 3.6 cannot take None inside a tuple, so 0 stands for it there, and a constant beside it says so."""
    return constant(0) if value is None else value


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int) -> int:
    """The least that is not below `n`."""
    return 1 << max(0, n - 1).bit_length()


@triton.jit
def program(AXIS: tl.constexpr) -> tl.tensor:
    """The program's index, wide enough for address arithmetic."""
    return tl.program_id(AXIS).to(tl.int64)
