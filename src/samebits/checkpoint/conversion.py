"""`samebits convert`: a checkpoint in another format, a tensor at a time."""

import math
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from samebits.checkpoint import tensors
from samebits.checkpoint.atomic import new_folder
from samebits.checkpoint.building import build, configure, plan_reading
from samebits.checkpoint.builtin import BUILTIN, is_builtin
from samebits.checkpoint.devices import real_device
from samebits.checkpoint.drawing import draw, drawn_packing
from samebits.checkpoint.files import CheckpointError, Files, Stored
from samebits.checkpoint.layouts import Layout, recognise, scaled_shape, weight_name
from samebits.checkpoint.matrices import ScaledMatrix, values_of
from samebits.checkpoint.merging import HEAD, Merger
from samebits.checkpoint.quantization import Quantization, quantizable, read_quantization
from samebits.checkpoint.writing import FORMATS, Convention, Shards, copy_small_files, write_json
from samebits.layers.storage import Encoded
from samebits.models.family import Spelling
from samebits.numerics import Numerics
from samebits.ops.scaled import quantize

_ALSO_FETCHED = ["*.md", "*.txt", "*.tiktoken", "LICENSE*", "NOTICE*"]
_PLAIN = torch.bfloat16
_SKIPPED = "skipped: "  # before the name of a tensor that the model has no place for


@dataclass
class Report:
    """Errors are norms of differences over norms of the weights, among those that were encoded anew."""

    nbytes: int = 0
    encoded: int = 0
    inexact: int = 0
    worst: tuple[float, str] = (0.0, "")
    merged: int = 0
    unfit: list[str] = field(default_factory=list)  # left unquantized, as the format cannot hold their shapes
    copied: list[str] = field(default_factory=list)  # skipped matrices that stay in EXL3
    squares: dict[str, float] = field(default_factory=lambda: dict.fromkeys(["values", "error", "adapter"], 0.0))
    along: float = 0.0  # the dot product of the adapter's changes with what they became

    @property
    def surviving(self) -> float:
        """The part of the adapter that is in the result. Weights that were on the format's grid round back to it."""
        return self.along / self.squares["adapter"] if self.squares["adapter"] else 1.0

    def share(self, what: str) -> float:
        """Of `error`, or of the `adapter`'s changes."""
        return math.sqrt(self.squares[what] / (self.squares["values"] or 1))

    def measure(self, name: str, values: Tensor, kept: Tensor) -> None:
        size, error = _square(values), _square(kept.float() - values)
        if not math.isfinite(size + error):
            raise CheckpointError(f"tensor {name} has values that are not finite")
        self.squares["values"] += size
        self.squares["error"] += error
        self.encoded, self.inexact = self.encoded + 1, self.inexact + (error > 0)
        self.worst = max(self.worst, (math.sqrt(error / (size or 1)), name))


def _square(values: Tensor) -> float:
    return float(values.norm(dim=-1).double().square().sum())


def convert(
    source: str | Path,
    destination: str | Path,
    to: str,
    *,
    merge: str | Path | None = None,
    device: torch.device | str | None = None,
    shard_bytes: int = 4 * 10**9,
) -> Report:
    """Write `source`, which is what `load` takes, to a new folder in one of `FORMATS`, plus the adapter `merge`."""
    if to not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {to!r}")
    place = real_device(device)
    with new_folder(Path(destination).expanduser()) as folder, torch.no_grad():
        files = None if is_builtin(source) else Files(source, code=True, also=_ALSO_FETCHED)
        options = BUILTIN[str(source)] if files is None else files.json("config.json")
        (family, config), quantization = configure(options), read_quantization(options)
        outline = build(family, config, torch.bfloat16, Numerics(), "meta")
        merger = Merger(merge, outline)
        weights: Generator[tuple[str, Tensor | Encoded], None, None]
        if files is None:
            spelling = Spelling(packing=drawn_packing(str(source), family))
            drawn = outline.slots(spelling.packing).items()
            weights, copied = ((name, draw(str(source), name, slot.shape, place)) for name, slot in drawn), []
        else:
            plan = plan_reading(family, config, stored := files.tensors(), quantization)
            spelling, layouts = plan.spelling, plan.layouts | _skipped(plan.skipped, stored, quantization)
            weights = tensors.read(layouts, stored, place, "Converting")
            copied = [name for name in plan.skipped if name.endswith(".trellis")]
            copy_small_files(files.folder, folder)
        # Powers of 2 stay so, and then most codes keep their values.
        powers = quantization.powers or quantization.method == "mxfp8" or quantization.fp4
        convention = Convention(to, spelling.scales, powers)
        wide = {
            name for name, slot in outline.slots(spelling.packing).items() if slot.parts[0][0].dtype == torch.float32
        }
        writer = _Writer(Shards(folder, shard_bytes), convention, spelling, merger, wide, Report(copied=copied))
        untie = config.tie_word_embeddings and merger.changes(HEAD)
        with closing(weights):
            for name, weight in weights:
                writer.write(name, weight)
                if untie and name == f"{outline.embed.name}.weight":
                    writer.write(HEAD, weight)
        if (surviving := writer.report.surviving) < 0.5:
            advice = "load the adapter beside the model" + ("" if to == "bf16" else ", or merge it into bf16")
            raise ValueError(f"rounding to {to} leaves only {max(surviving, 0):.0%} of the adapter's change; {advice}")
        writer.shards.finish()
        result = convention.config(options, sorted({*writer.plain, "lm_head"}))
        for each in (result, result.get("text_config") or {}) if untie else ():
            each["tie_word_embeddings"] = False
        write_json(folder / "config.json", result)
    writer.report.nbytes = writer.shards.nbytes
    return writer.report


def _skipped(names: list[str], stored: Mapping[str, Stored], quantization: Quantization) -> dict[str, Layout]:
    """Those that are quantized must follow the new config."""
    shapes = {weight_name(name): shape for name in names if (shape := scaled_shape(name, stored))}
    found = {name: recognise(name, shape, stored, quantization) for name, shape in shapes.items()}
    taken = {name for layout in found.values() for name in layout.names.values()}
    found |= {name: Layout(stored[name].shape, None, {"values": name}) for name in names if name not in taken}
    return {_SKIPPED + name: layout for name, layout in found.items()}


@dataclass
class _Writer:
    shards: Shards
    convention: Convention
    spelling: Spelling
    merger: Merger
    wide: set[str]  # the weights that a model holds in fp32, whatever its dtype
    report: Report
    plain: set[str] = field(default_factory=set)

    def write(self, name: str, weight: Tensor | Encoded) -> None:
        if name.startswith(_SKIPPED):
            name = name.removeprefix(_SKIPPED)
            self._add(name, weight if isinstance(weight, Tensor) else self._encoded(name, weight, True))
        elif not isinstance(weight, Tensor) or not (weight.ndim == 3 or "gate_up_proj" in name):
            self._add(self.spelling(name), self._converted(name, weight))
        elif self.convention.blocks:
            for each, matrix in _apart(name, weight):
                self._add(self.spelling(each), self._converted(each, matrix))
        else:
            matrices = [values_of(self._converted(*each), _PLAIN) for each in _apart(name, weight)]
            self._add(self.spelling(name), torch.cat(matrices).view(weight.shape))

    def _add(self, name: str, weight: Tensor | ScaledMatrix) -> None:
        if isinstance(weight, Tensor) and weight.ndim == 2 and name.endswith(".weight"):
            self.plain.add(name.removesuffix(".weight"))
        self.shards.add({name: weight} if isinstance(weight, Tensor) else self.convention.tensors(name, weight))

    def _converted(self, name: str, weight: Tensor | Encoded) -> Tensor | ScaledMatrix:
        dtype = torch.float32 if name in self.wide else _PLAIN
        if isinstance(weight, Tensor):
            if not weight.is_floating_point():
                return weight
            dtype = weight.dtype if name in self.wide or self.convention.blocks else dtype
        if not self.merger.changes(name):
            return self._encoded(self.spelling(name), weight, quantizable(name), dtype)
        before = values_of(weight, torch.float32)
        merged = self.merger.merged(name, before)
        result = self._encoded(
            self.spelling(name), merged, quantizable(name), torch.float32 if name in self.wide else dtype
        )
        change, kept = merged - before, values_of(result, torch.float32) - before
        self.report.merged += 1
        self.report.squares["adapter"] += _square(change)
        self.report.along += float((change * kept).sum(-1).double().sum())
        return result

    def _encoded(
        self, name: str, weight: Tensor | Encoded, quantized: bool, dtype: torch.dtype = _PLAIN
    ) -> Tensor | ScaledMatrix:
        blocks = self.convention.blocks if quantized else None
        if isinstance(weight, ScaledMatrix) and weight.blocks == blocks:
            return weight
        if isinstance(weight, Tensor) and weight.dtype == dtype and blocks is None:
            return weight
        values = values_of(weight, torch.float32)
        if blocks and blocks.columns == 32 and values.shape[1] % 32:
            blocks = None
            self.report.unfit.append(name)
        result = ScaledMatrix(*quantize(values, blocks, self.convention.powers), blocks) if blocks else values.to(dtype)
        self.report.measure(name, values, values_of(result, torch.float32))
        return result


def _apart(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The projections in a tensor that transformers has stacked or fused, in their order."""
    if tensor.ndim == 3:
        for expert, matrix in enumerate(tensor):
            yield from _apart(re.sub(r"(\w+)$", rf"{expert}.\1.weight", name), matrix)
    elif "gate_up_proj" in name:
        yield from zip((name.replace("gate_up", half) for half in ("gate", "up")), tensor.chunk(2), strict=True)
    else:
        yield name, tensor
