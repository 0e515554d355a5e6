"""b12x's mixture of trellis-coded experts. It has no backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, runs_kernels, with_kernel
from samebits.ops.gradients import differentiating
from samebits.ops.trellis import Trellis, inner_product, part_product
from samebits.ops.trellis_codes import BLOCK, Codebook, full_table, hadamard

Table = Literal["auto", "compact", "full"]

OUTER = 512  # the block of the transform of the hidden axis, for coupled experts
_FULL_SHARED = 160 * 1024  # bytes of shared memory that the full table and the tallest tile need


class Situ(NamedTuple):
    """`beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta)`. The defaults are Kimi-K3's."""

    beta: float = 4.0
    linear_beta: float = 25.0


@dataclass(frozen=True, eq=False)
class TrellisExperts:
    """One rank's channels of every expert. Make it with `prepare`, or with `checkpoint.b12x.Container.layer`.

    With `signs`, experts are *coupled*: gate and up share an input and are mixed by an intermediate transform.
    """

    gate_up: Trellis
    down: Trellis
    signs: Tensor | None  # int8 [experts, 3 * width]: two thirds before the activation, and one after

    @classmethod
    def prepare(
        cls,
        trellises: Sequence[Tensor],
        rotations: Tensor,
        suh: Sequence[Tensor],
        svh: Tensor,
        signs: Tensor | None = None,
        *,
        codebook: Codebook = "lut_e4m3",
        table: Table = "auto",
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> "TrellisExperts":
        """From gate's, up's and down's int16 `[experts, inputs / 16, outputs / 16, 16 * bits]`, on any device.

        `rotations` is `[experts, 3, width]`. `suh` is gate's and up's, or if coupled the one that they share; these and
        `svh` are `[hidden]` or `[experts, hidden]`. `signs` is from `coupling_signs`.
        """
        require(len(trellises) == 3 and all(each.ndim == 4 for each in trellises), "give stacks of gate, up and down")
        (gate, up, last), coupled = trellises, signs is not None
        count, hidden, width, bits = len(gate), gate.shape[1] * 16, gate.shape[2] * 16, gate.shape[3] / 16
        device, step = torch.device(device or gate.device), OUTER if coupled else BLOCK
        require(hidden % step == width % BLOCK == 0, f"hidden must be a multiple of {step}, and width of {BLOCK}")
        require(rotations.shape == (count, 3, width), f"rotations must be [{count}, 3, {width}]")
        require(signs is None or signs.shape == (count, 3 * width), f"signs must be [{count}, {3 * width}]")
        require(len(suh) == 2 - coupled, "coupled experts take one suh, and others two")
        fits = all(each.shape in ((hidden,), (count, hidden)) for each in (*suh, svh))
        require(fits, f"suh and svh must be [{hidden}] or [{count}, {hidden}]")
        full = _takes_full(table, codebook, bits, device)
        gate_up = Trellis.zeros((count, 2 * width, hidden), bits, codebook, dtype, device, (width, width))
        down = Trellis.zeros((count, hidden, width), bits, codebook, dtype, device)
        gate_up.fill(gate, suh[0].expand(count, -1), rotations[:, 0], 0)
        gate_up.fill(up, suh[-1].expand(count, -1), rotations[:, 1], 1)
        down.fill(last, rotations[:, 2], svh.expand(count, -1))
        if coupled:
            gate_up = replace(gate_up, parts=(2 * width,), suh=gate_up.suh[:, :1].contiguous())
        lookup = full_table(int(bits)).to(device) if full else down.table
        signs = None if signs is None else signs.to(device, torch.int8).contiguous()
        return cls(replace(gate_up, table=lookup), replace(down, table=lookup), signs)

    @property
    def table(self) -> Table | None:
        """Which was chosen. A codebook that is computed has none."""
        return None if self.down.table is None else "full" if len(self.down.table) == 65536 else "compact"


def _takes_full(table: Table, codebook: Codebook, bits: float, device: torch.device) -> bool:
    require(table in ("auto", "compact", "full"), f"table must be auto, compact or full, not {table!r}")
    if codebook != "lut_e4m3" or table == "compact":
        require(table != "full", f"the {codebook} codebook is computed, and has no full table")
        return False
    if not runs_kernels(device):
        return True
    from samebits.ops.kernels.launch import chip

    with torch.cuda.device(device if device.type == "cuda" else -1):
        fits, faster = chip().shared >= _FULL_SHARED, chip().wgmma and bits > 2
    require(fits or table == "auto", f"the full table needs a GPU with {_FULL_SHARED >> 10} KiB of shared memory")
    return table == "full" or (fits and faster)


def coupling_signs(patterns: Tensor, channels: range, total: int) -> Tensor:
    """For experts with these sign `patterns`, and a rank's `channels` out of the `total` of all ranks."""
    require(bool(((patterns >= 0) & (patterns < 8)).all()), "a sign pattern is from 0 to 7")
    require(0 <= channels.start < channels.stop <= total, f"the channels must be among the {total}")
    signs = torch.ones(8, 3 * len(channels), dtype=torch.int8, device="cpu")
    for pattern in range(1, 8):
        for axis, (own, each) in enumerate(zip(signs[pattern].split(2 * len(channels)), (2, 1), strict=True), 1):
            seed = (0x6A09E667F3BCC909 * pattern + 0xBB67AE8584CAA73B * axis) % 2**63
            draws = torch.randint(2, (each * total,), generator=torch.Generator().manual_seed(seed), device="cpu")
            own.copy_(2 * draws[each * channels.start : each * channels.stop] - 1)
    return signs[patterns.cpu().long()]


def trellis_experts(
    x: Tensor, ids: Tensor, weights: Tensor, prepared: TrellisExperts, situ: Situ | None = None
) -> Tensor:
    """As `experts`, with SwiGLU or with `situ`. Ranks add their results.

    A slot whose id is no expert's, such as -1, is dead and adds nothing, whatever its row and its weight hold. The
    other ids are distinct within a row.
    """
    _, hidden, _ = prepared.down.shape
    require(x.ndim == 2 and x.shape[1] == hidden, f"x must be [rows, {hidden}]")
    require(x.dtype == prepared.down.dtype, "x and the experts must have one dtype")
    require(ids.ndim == 2 and len(ids) == len(x) and ids.shape == weights.shape, "ids, weights must be [rows, slots]")
    require((ids.dtype, weights.dtype) == (torch.int32, torch.float32), "ids must be int32 and weights fp32")
    require(x.device == ids.device == weights.device == prepared.down.codes.device, "all must be on one device")
    require(situ is None or min(situ) > 0, "SiTU's betas must be positive")
    require(not differentiating(x, weights), "trellis_experts has no backward pass")
    return _experts(x, ids, weights, prepared, situ)


def _activate(g: Tensor, u: Tensor, situ: Situ | None) -> Tensor:
    def capped(x: Tensor, cap: float) -> Tensor:
        return ((fixed.sigmoid(x.double() * (2 / cap)) * 2 - 1) * cap).float()

    return fixed.sigmoid(g) * (g * u if situ is None else capped(g, situ.beta) * capped(u, situ.linear_beta))


def _gated(x: Tensor, gate_up: Trellis, signs: Tensor | None, situ: Situ | None) -> Tensor:
    if signs is None:
        return _activate(part_product(x, gate_up.part(0)), part_product(x, gate_up.part(1)), situ)

    def woven(both: Tensor) -> Tensor:
        return both.unflatten(-1, (2, -1, 32)).transpose(-3, -2).flatten(-3)

    both = inner_product(hadamard(hadamard(x, OUTER) * gate_up.suh), gate_up)
    z = hadamard(hadamard(woven(both)) * woven(gate_up.svh)) * signs[: len(gate_up)]
    return hadamard(_activate(z[:, ::2], z[:, 1::2], situ) * signs[len(gate_up) :])


@with_kernel("trellis_moe.experts")
def _experts(x: Tensor, ids: Tensor, weights: Tensor, prepared: TrellisExperts, situ: Situ | None) -> Tensor:
    outputs = x.new_zeros(*ids.shape, x.shape[1], dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(prepared.down))].unique().tolist():
        rows, slots = (ids == expert).nonzero().unbind(1)
        signs = None if prepared.signs is None else prepared.signs[expert]
        gated = _gated(x[rows].float(), prepared.gate_up[expert], signs, situ)
        outputs[rows, slots] = part_product(gated, prepared.down[expert]) * weights[rows, slots, None]
    total = sum(outputs.unbind(1), x.new_zeros(x.shape, dtype=torch.float32))
    return (total if prepared.signs is None else hadamard(total, OUTER)).to(x.dtype)
