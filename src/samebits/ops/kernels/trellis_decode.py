"""A tile of a trellis weight's inner values. Each thread decodes 64, which are its share of a tensor-core operand."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import make_backend
from triton.language.target_info import cuda_capability_geq

from samebits.ops.kernels.launch import cdiv, chip, constant, member
from samebits.ops.trellis import Trellis
from samebits.ops.trellis_codes import INCREMENTS, MULTIPLIERS

_SHARED_END = tl.constexpr(
    "{ .reg .b32 size; mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, size; }"
)
# Each takes two products of a state and the multiplier, or two addresses, and gives two fp16 values.
_BYTE_SUM = tl.constexpr("""{ .reg .b32 a, b, scale, shift;
    dp4a.u32.u32 a, $1, 0x01010101, 0x6400; dp4a.u32.u32 b, $2, 0x01010101, 0x6400; prmt.b32 a, a, b, 0x5410;
    mov.b32 scale, 0x1EEE1EEE; mov.b32 shift, 0xC931C931; fma.rn.f16x2 $0, a, scale, shift; }""")
_HALF_SUM = tl.constexpr("""{ .reg .b32 a, b; .reg .b16 low, high, first, second;
    lop3.b32 a, $1, 0x8FFF8FFF, 0x3B603B60, 0x6A; lop3.b32 b, $2, 0x8FFF8FFF, 0x3B603B60, 0x6A;
    mov.b32 {low, high}, a; add.rn.f16 first, low, high; mov.b32 {low, high}, b; add.rn.f16 second, low, high;
    mov.b32 $0, {first, second}; }""")
_LOOK_UP = tl.constexpr("""{ .reg .b32 a, b; .reg .b16 both;
    ld.shared.u8 a, [$1]; ld.shared.u8 b, [$2]; mad.lo.u32 a, b, 256, a; cvt.u16.u32 both, a;
    cvt.rn.f16x2.e4m3x2 $0, both; }""")


class Codes(NamedTuple):
    """A stack's bit strings as one kernel argument."""

    words: Tensor
    table: Tensor
    stride: int  # between matrices
    blocks: int  # of 128 inputs
    length: tl.constexpr  # of a strip, in 16 bits
    codebook: tl.constexpr
    multiplier: tl.constexpr
    increment: tl.constexpr
    entries: tl.constexpr  # of the table


def codes_of(weight: Trellis) -> Codes:
    words, name, entries = weight.codes, weight.codebook, 0 if weight.table is None else len(weight.table)
    constants = words.shape[3], name, MULTIPLIERS[name], INCREMENTS[name], entries
    return Codes(words, member(weight.table), words.stride(0), words.shape[2], *map(constant, constants))


@dataclass
class _Tabled:
    """A kernel for `launch`, with room for a table at the end of its shared memory.

    Triton cannot index shared memory, and ptxas lets inline PTX declare no more than 48 KiB of it.
    """

    kernel: Any
    entries: int

    def __getitem__(self, grid: Any) -> Any:
        def run(*args: Any, **options: Any) -> None:
            compiled = self.kernel.run(*args, grid=grid, warmup=True, **options)
            if not hasattr(compiled, "tabled"):
                shared = cdiv(compiled.metadata.shared, 128) * 128 + self.entries
                compiled.metadata, compiled.tabled = compiled.metadata._replace(shared=shared), True
                compiled.packed_metadata = make_backend(compiled.metadata.target).pack_metadata(compiled.metadata)
            self.kernel[grid](*args, **options)

        return run


def with_table(kernel: Any, weight: Trellis) -> Any:
    return _Tabled(kernel, len(weight.table)) if weight.table is not None and chip().hopper else kernel


@triton.jit
def open_table(codes: Codes) -> tl.tensor:
    """Where `decode` finds the table, which from Hopper on is a copy. The kernel must be launched `with_table`."""
    if codes.entries == 0:
        return 0
    elif cuda_capability_geq(9, 0):
        table = tl.inline_asm_elementwise(_SHARED_END, "=r", [], tl.uint32, is_pure=False, pack=1) - codes.entries
        offsets = tl.arange(0, codes.entries // 16) * 16
        copy: tl.constexpr = "cp.async.cg.shared.global [$1], [$2], 16; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(copy, "=r,r,l", [table + offsets, codes.table + offsets], tl.int32, False, 1)
        tl.inline_asm_elementwise("cp.async.wait_all; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        # Asking again keeps every look-up after the barrier.
        return tl.inline_asm_elementwise(_SHARED_END, "=r", [], tl.uint32, is_pure=False, pack=1) - codes.entries
    else:
        return codes.table


@triton.jit
def _bytes(low: tl.tensor, high: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, WHICH], tl.uint32, True, 1)


@triton.jit
def _states(at: tl.tensor, before: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """`[threads, strip, 2, 2, 2, 2, 2]`. Joins, unlike broadcasts, make every shift a constant."""
    words: tl.tuple = (tl.load(before + (LENGTH - 1) * 32).to(tl.uint32),)
    for word in tl.static_range(LENGTH):
        words += (tl.load(at + word * 32).to(tl.uint32),)
    found: tl.tuple = ()
    for strip in tl.static_range(2):
        for word in tl.static_range(LENGTH):
            if cuda_capability_geq(9, 0):
                window = _bytes(words[word + 1], words[word], 0x7632 if strip else 0x5410)
            else:
                window = words[word] >> 16 * strip << 16 | words[word + 1] >> 16 * strip & 0xFFFF
            # The states that end within this word.
            for count in tl.static_range((word * 32 + 1) // LENGTH + 1, (word * 32 + 33) // LENGTH + 1):
                found += (_cut(window, word * 16 + 16 - count * LENGTH // 2),)
    for level in tl.static_range(6):
        joined: tl.tuple = ()
        for i in tl.static_range(32 >> level):
            joined += (tl.join(found[i], found[i + (32 >> level)]),)
        found = joined
    return found[0]


@triton.jit
def _cut(window: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    if cuda_capability_geq(9, 0):  # two states that are a byte apart share the shift
        return _bytes(window >> SHIFT % 8, 0, 0x4421 if SHIFT >= 8 else 0x4410)
    else:
        return window >> SHIFT & 0xFFFF


@triton.jit
def _ranks(states: tl.tensor, codes: Codes) -> tl.tensor:
    """The places in the compact table."""
    BITS: tl.constexpr = codes.length // 2
    mixed = states >> BITS ^ states >> BITS + 11
    p = ((mixed ^ mixed << 11) & 2 ** (16 - BITS) - 1) * codes.multiplier + codes.increment
    top = p >> 20
    for bit in tl.static_range(BITS):
        top ^= states << 11 - 2 * bit & 0x800 >> bit
    return top & 4096 - 2 ** (12 - BITS) | p >> 4 & 2 ** (12 - BITS) - 1


@triton.jit
def _values(states: tl.tensor, codes: Codes, table: tl.tensor) -> tl.tensor:
    if codes.entries == 0:
        p = states * codes.multiplier + codes.increment
    else:
        p = table + (states if codes.entries == 65536 else _ranks(states, codes))
    if cuda_capability_geq(9, 0):
        code: tl.constexpr = _LOOK_UP if codes.entries else _BYTE_SUM if codes.codebook == "mul1" else _HALF_SUM
        # Impure as in `formats.as_operand`, except on sm_100, whose pipeliner cannot take that.
        pure: tl.constexpr = cuda_capability_geq(10, 0) and not cuda_capability_geq(12, 0)
        return tl.inline_asm_elementwise(code, "=r,r,r", [p], tl.float16, is_pure=pure, pack=2)
    elif codes.entries > 0:
        byte = tl.load(p).to(tl.uint16)
        return ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    elif codes.codebook == "mul1":
        pairs = (p & 0xFF00FF) + (p >> 8 & 0xFF00FF)
        return (((pairs + (pairs >> 16) & 0xFFFF) + 1024).to(tl.float32) * (887 / 131072) - 10.3828125).to(tl.float16)
    else:
        p = p & 0x8FFF8FFF ^ 0x3B603B60
        return p.to(tl.uint16).to(tl.float16, bitcast=True) + (p >> 16).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def decode(
    codes: Codes,
    table: tl.tensor,
    matrix: tl.tensor,
    output: tl.tensor,
    block: tl.tensor,
    BN: tl.constexpr,
    NATURAL: tl.constexpr,
) -> tl.tensor:
    """fp16 `[BN, 128]`, from `output` on. Unless `NATURAL`, the inputs are in the order that `as_decoded` gives."""
    thread = tl.arange(0, 2 * BN)
    corner = matrix.to(tl.int64) * codes.stride + (output // 16 * codes.blocks + block).to(tl.int64) * codes.length * 32
    rings = thread // 32 * codes.blocks * codes.length * 32
    at, before = codes.words + corner + (rings + thread % 32), codes.words + corner + (rings + (thread + 28) % 32)
    tile = _values(_states(at, before, codes.length), codes, table).reshape(BN // 16, 8, 4, 2, 4, 2, 2, 2)
    if NATURAL:
        return tile.permute(0, 5, 1, 3, 2, 6, 4, 7).reshape(BN, 128)
    else:
        return tile.permute(0, 5, 1, 3, 6, 4, 2, 7).reshape(BN, 128)


@triton.jit
def as_decoded(x: tl.tensor) -> tl.tensor:
    """A row, reordered so that the 16 inputs of a strip meet the thread that has it."""
    return x.reshape(x.numel // 64, 4, 8, 2).permute(0, 2, 1, 3).reshape(x.numel)
