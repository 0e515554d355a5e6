"""A tile of a trellis weight's inner values. Each thread decodes 64, which are its share of a tensor-core operand."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from samebits.ops.kernels.launch import constant, member
from samebits.ops.trellis import Trellis
from samebits.ops.trellis_codes import INCREMENTS, MULTIPLIERS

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


@triton.jit
def _bytes(low: tl.tensor, high: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return _three("prmt.b32", low, high, WHICH)


@triton.jit
def _states(words: tl.tuple, LENGTH: tl.constexpr) -> tl.tensor:
    """`[threads, strip, 2, 2, 2, 2, 2]`. Joins, unlike broadcasts, make every shift a constant."""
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
    return _joined(found)


@triton.jit
def _joined(found: tl.tuple) -> tl.tensor:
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
def _three(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def spread_places(codes: Codes, words: tl.tuple, thread: tl.tensor) -> tl.tensor:
    """As `_ranks` of `_states` at 2 bits, for a table that is spread: rank `r` is at `64 * (r % 1024) + r // 1024`.

    Each word of it is there 16 times, so that only two threads share a bank. The hash's input is made a byte at a time,
    for four states at once. The repeats in these loops are for the compiler to merge.
    """
    copies = (thread.to(tl.uint32) & 15) * 0x04040404
    found: tl.tuple = ()
    for strip in tl.static_range(2):
        high = words[0] >> 16 * strip
        for word in tl.static_range(1, 5, 2):
            low = _bytes(words[word + 1], words[word], 0x7632 if strip else 0x5410)
            mirrored = low >> 1 & 0x55555555 | low << 1 & 0xAAAAAAAA
            for byte in tl.static_range(3, -1, -1):
                for shift in tl.static_range(6, -1, -2):
                    rest = _three("shf.r.wrap.b32", low, high, shift + 2)
                    first = rest ^ _three("shf.r.wrap.b32", low, high, shift + 13) & 0x07070707
                    middle = _three("shf.r.wrap.b32", low, high, shift + 10) & 0x07070707
                    second = _three("mad.lo.u32", rest & 0x07070707, 8, middle)
                    p = _bytes(first, second, 0xCC40 + 0x1111 * byte) * codes.multiplier + codes.increment
                    own = _three("dp4a.u32.u32", mirrored >> shift & 0x03030303 | copies, 1 << 8 * byte, 0)
                    found += (_three("shf.l.wrap.b32", p, p, 2) & 0xFFC3 ^ own,)
            high = low
    return _joined(found)


@triton.jit
def places(codes: Codes, table: tl.tensor, words: tl.tuple) -> tl.tensor:
    """Each state's hash, or its entry in `table`, which is a pointer or an address in shared memory."""
    states = _states(words, codes.length)
    if codes.entries == 0:
        return states * codes.multiplier + codes.increment
    else:
        return table + (states if codes.entries == 65536 else _ranks(states, codes))


@triton.jit
def _values(p: tl.tensor, codes: Codes) -> tl.tensor:
    if cuda_capability_geq(9, 0) and not p.dtype.is_ptr():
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
def words_of(codes: Codes, matrix: tl.tensor, output: tl.tensor, block: tl.tensor, thread: tl.tensor) -> tl.tuple:
    """Each thread's words for a block of 128 inputs, after the last of its neighbour's. Two threads have an output."""
    corner = matrix.to(tl.int64) * codes.stride + (output // 16 * codes.blocks + block).to(tl.int64) * codes.length * 32
    rings = thread // 32 * codes.blocks * codes.length * 32
    at, before = codes.words + corner + (rings + thread % 32), codes.words + corner + (rings + (thread + 28) % 32)
    words: tl.tuple = (tl.load(before + (codes.length - 1) * 32).to(tl.uint32),)
    for word in tl.static_range(codes.length):
        words += (tl.load(at + word * 32).to(tl.uint32),)
    return words


@triton.jit
def inner_values(codes: Codes, p: tl.tensor, NATURAL: tl.constexpr) -> tl.tensor:
    """From `places`."""
    BN: tl.constexpr = p.shape[0] // 2
    tile = _values(p, codes).reshape(BN // 16, 8, 4, 2, 4, 2, 2, 2)
    if NATURAL:
        return tile.permute(0, 5, 1, 3, 2, 6, 4, 7).reshape(BN, 128)
    else:
        return tile.permute(0, 5, 1, 3, 6, 4, 2, 7).reshape(BN, 128)


@triton.jit
def decode(
    codes: Codes, matrix: tl.tensor, output: tl.tensor, block: tl.tensor, BN: tl.constexpr, NATURAL: tl.constexpr
) -> tl.tensor:
    """fp16 `[BN, 128]`, from `output` on. Unless `NATURAL`, the inputs are in the order that `as_decoded` gives."""
    words = words_of(codes, matrix, output, block, tl.arange(0, 2 * BN))
    return inner_values(codes, places(codes, codes.table, words), NATURAL)


@triton.jit
def as_decoded(x: tl.tensor) -> tl.tensor:
    """A row, reordered so that the 16 inputs of a strip meet the thread that has it."""
    return x.reshape(x.numel // 64, 4, 8, 2).permute(0, 2, 1, 3).reshape(x.numel)
