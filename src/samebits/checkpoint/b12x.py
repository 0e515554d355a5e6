"""b12x's container of trellis-coded experts: a manifest, and one file for each layer."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.checkpoint.files import CheckpointError, Files
from samebits.ops.trellis_codes import BLOCK, MULTIPLIERS, Codebook
from samebits.ops.trellis_moe import OUTER, Table, TrellisExperts, coupling_signs

MANIFEST = "exl3-manifest.json"
SLOT = 32  # intermediate channels
_RATES = {"lut_e4m3": (2, 3, 4), "mcg": (3, 4, 5, 6)}


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _are_indices(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int and each >= 0 for each in value)


class Container:
    """A folder. Opening it checks the manifest; `layer` reads a rank's share of one layer."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / MANIFEST).is_file():
            raise CheckpointError(f"{folder} is not a folder with {MANIFEST} in it")
        self._manifest = Files(self.folder).json(MANIFEST)
        self._one_of("kind", "exl3-manifest")
        self._one_of("schema", "exl3-v1")
        self._one_of("rates.structure", "uniform")
        self._one_of("geometry.slot_channels", SLOT)
        self.codebook: Codebook = self._one_of("codebook", *_RATES)
        self._one_of("codebook_seed", MULTIPLIERS["mcg"] if self.codebook == "mcg" else None)
        self.bits = int(self._one_of("rates.bits", *_RATES[self.codebook]))
        self.coupled: bool = self._one_of("hadamard.intermediate_hadamard", True, False)
        self._own_scales: bool = self._one_of("hadamard.per_expert_input_rotations", True, False)
        if self.coupled:
            self._one_of("hadamard.pre_block", OUTER)
            self._one_of("hadamard.post_block", BLOCK)
        self.experts, self.slots = self._multiple("geometry.num_experts"), self._multiple("geometry.num_slots")
        self.hidden = self._multiple("geometry.hidden_size", OUTER if self.coupled else BLOCK)
        self._one_of("geometry.intermediate_size", self.slots * SLOT)
        self.layers: list[int] = self._field("geometry.moe_layer_indices", _are_indices, "a list of layers")
        self.alignment = self._multiple("layout.extent_alignment_slots")
        self._row_alignment = self._multiple("layout.row_alignment")
        listed = self._field("layout.extent_barriers", lambda value: _are_indices(value or []), "a list of slots")
        self.barriers: list[int] = sorted({*(listed or []), *[self.slots // 2] * self.coupled})

    def _field(self, name: str, valid: Callable[[Any], bool], wanted: str) -> Any:
        value: Any = self._manifest
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if not valid(value):
            raise CheckpointError(f"{self.folder / MANIFEST}: samebits needs {name} to be {wanted}, not {value!r}")
        return value

    def _one_of(self, name: str, *options: Any) -> Any:
        return self._field(name, options.__contains__, " or ".join(map(repr, options)))

    def _multiple(self, name: str, of: int = 1) -> int:
        wanted = "a positive integer" if of == 1 else f"a multiple of {of}"
        return self._field(name, lambda value: _is_count(value) and value % of == 0, wanted)

    def _check_extent(self, slots: range) -> None:
        name = f"the extent of slots {slots.start} to {slots.stop - 1}"
        if slots.step != 1 or not 0 <= slots.start < slots.stop <= self.slots:
            raise CheckpointError(f"{name} must be a run among the {self.slots} slots")
        for step in self.alignment, BLOCK // SLOT:
            if slots.start % step or len(slots) % step:
                raise CheckpointError(f"{name} must have a start and a length that are multiples of {step}")
        for barrier in self.barriers:
            if slots.start < barrier < slots.stop:
                raise CheckpointError(f"{name} straddles the barrier at slot {barrier}; read each side by itself")

    def _path(self, index: int, verify: bool) -> Path:
        if index not in self.layers:
            raise CheckpointError(f"layer {index} has no experts in {self.folder}")
        name = self._field(
            f"layers.{index}.file", lambda it: isinstance(it, str) and Path(it).name == it, "a file's name"
        )
        if verify:
            with (self.folder / name).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if digest != self._field(f"layers.{index}.sha256", lambda it: isinstance(it, str), "a hash").lower():
                raise CheckpointError(f"{self.folder / name} does not have the sha256 that the manifest gives")
        return self.folder / name

    def _read(self, path: Path, slots: range, size: int) -> dict[str, Tensor]:
        scales = "F16", [self.experts, self.hidden] if self._own_scales else [self.hidden]
        wanted = {
            "codes": ("U8", [self.slots, size + -size % self._row_alignment]),
            "rotations": ("F16", [self.slots, self.experts, 3, SLOT]),
            **dict.fromkeys(["gate_suh", "up_suh", "down_svh"], scales),
            **({"sign_pattern": ("U8", [self.experts])} if self.coupled else {}),
        }
        tensors = {}
        with safe_open(path, "pt") as file:
            if odd := sorted(wanted.keys() ^ set(file.keys())):
                raise CheckpointError(f"{path} {'lacks' if odd[0] in wanted else 'should not have'} {odd[0]}")
            for name, form in wanted.items():
                stored = file.get_slice(name)
                if (found := (stored.get_dtype(), stored.get_shape())) != form:
                    raise CheckpointError(f"{name} in {path} must be {form[0]} {form[1]}, not {found[0]} {found[1]}")
                tensors[name] = stored[slots.start : slots.stop] if name in ("codes", "rotations") else stored[:]
        if self.coupled and int(tensors["sign_pattern"].max()) > 7:
            raise CheckpointError(f"sign_pattern in {path} must be from 0 to 7")
        return tensors

    def layer(
        self,
        index: int,
        slots: range | None = None,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        table: Table = "auto",
        verify: bool = True,
    ) -> TrellisExperts:
        """The extent `slots`, by default all. Only its rows are read, though `verify` hashes the whole file."""
        self._check_extent(slots := range(self.slots) if slots is None else slots)
        shape = len(slots), self.experts, 3, 2, self.hidden // 16, 16 * self.bits
        size = 2 * torch.Size(shape[1:]).numel()
        try:
            tensors = self._read(self._path(index, verify), slots, size)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"layer {index} in {self.folder} is missing, truncated or damaged: {error}"
            ) from error
        codes = tensors["codes"][:, :size].to(device).contiguous().view(torch.int16).view(shape)
        gate, up, down = codes.permute(2, 1, 0, 3, 4, 5).flatten(2, 3)
        suh, signs = [tensors["gate_suh"], tensors["up_suh"]], None
        if self.coupled:
            suh, channels = [suh[slots.start >= self.slots // 2]], range(slots.start * SLOT, slots.stop * SLOT)
            signs = coupling_signs(tensors["sign_pattern"], channels, self.slots * SLOT)
        return TrellisExperts.prepare(
            (gate.transpose(1, 2), up.transpose(1, 2), down),
            tensors["rotations"].permute(1, 2, 0, 3).flatten(2),
            *(suh, tensors["down_svh"], signs),
            codebook=self.codebook,
            table=table,
            dtype=dtype,
        )
