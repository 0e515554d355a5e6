"""Which stored tensors make up a weight, and in what format. They decide: configs' lists of exceptions have errors."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from samebits import ops
from samebits.checkpoint.files import DTYPES, CheckpointError, Stored
from samebits.checkpoint.quantization import Quantization
from samebits.layers.storage import Scaled, Storage, Trellised
from samebits.ops.scaled import MXFP4
from samebits.ops.trellis import padded
from samebits.ops.trellis_codes import RATES, Codebook

FLOATS, INTEGERS = ("BF16", "F16", "F32", "F64"), ("I32", "I64")
_E8M0 = ("F8_E8M0", "U8")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    storage: Storage
    names: dict[str, str]  # of the stored tensors, by their roles; the largest is first


def weight_name(name: str) -> str:
    """Some formats give the codes a name of their own."""
    return f"{name.rpartition('.')[0]}.weight" if name.endswith((".weight_packed", ".trellis")) else name


def recognise(
    name: str, shape: tuple[int, ...], stored: Mapping[str, Stored], quantization: Quantization, integers: bool = False
) -> Layout:
    """For the weight `name`, of which the model needs `shape`."""
    module, _, leaf = name.rpartition(".")
    if leaf == "weight" and len(shape) == 2:
        if f"{module}.trellis" in stored:
            return _trellis(module, shape, stored)
        if f"{module}.weight_packed" in stored or stored[name].dtype in ("F8_E4M3", "I8", "U8"):
            return _scaled(module, shape, stored, quantization)
    if name not in stored:
        raise CheckpointError(f"tensor {name} cannot be quantized")
    if leaf == "bias" and f"{module}.trellis" in stored and stored[name].shape != shape:
        _expect(name, stored, FLOATS, (padded(shape[0]),))
    else:
        _expect(name, stored, INTEGERS if integers else FLOATS, shape)
    return Layout(shape, None, {"values": name})


def scaled_shape(name: str, stored: Mapping[str, Stored]) -> tuple[int, ...] | None:
    """The shape of the matrix whose codes these are, if they are: for one that the model has no place for."""
    tensor = stored[name]
    per_element = {"F8_E4M3": 1, "I8": 2, "U8": 2, "I32": 8 * name.endswith("_packed")}.get(tensor.dtype)
    if not per_element or len(tensor.shape) != 2 or not name.endswith((".weight", ".weight_packed")):
        return None
    return tensor.shape[0], tensor.shape[1] * per_element


def _expect(name: str, stored: Mapping[str, Stored], dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
    found = stored[name]
    if found.dtype not in dtypes:
        raise CheckpointError(f"wrong dtype: tensor {name} is {found.dtype}, not {' or '.join(dtypes)}")
    if found.shape != shape:
        raise CheckpointError(f"wrong shape: tensor {name} is {list(found.shape)}, but the config needs {list(shape)}")


def _scale(codes: str, candidates: list[str], stored: Mapping[str, Stored]) -> str:
    if found := [name for name in candidates if name in stored]:
        return found[0]
    raise CheckpointError(
        f"tensor {codes} is {stored[codes].dtype}, but its scale {' or '.join(candidates)} is missing"
    )


def _scaled(module: str, shape: tuple[int, ...], stored: Mapping[str, Stored], quantization: Quantization) -> Layout:
    """Every scale multiplies, whatever its name."""
    compressed = f"{module}.weight_packed" in stored
    codes = f"{module}.weight_packed" if compressed else f"{module}.weight"
    leaves = ["weight_scale"] if compressed else ["weight_scale_inv", "scale"]
    scales = _scale(codes, [f"{module}.{leaf}" for leaf in leaves], stored)
    kind, scale_kind = stored[codes].dtype, stored[scales].dtype
    dtypes: tuple[str, ...]
    if kind == "F8_E4M3":
        scale = torch.uint8 if scale_kind in _E8M0 else torch.float32
        blocks, per_element, dtypes = ops.Blocks("e4m3", *quantization.block, scale), 1, (*FLOATS[:3], *_E8M0)
    elif kind == "I32":
        scale = DTYPES.get(scale_kind, torch.float32)
        blocks, per_element, dtypes = ops.Blocks("int4", 1, quantization.group, scale), 8, FLOATS[:3]
    else:
        blocks, per_element, dtypes = MXFP4, 2, _E8M0
    if per_element > 1 and shape[1] % 32:
        raise CheckpointError(f"tensor {codes} has 4-bit codes, which need a multiple of 32 inputs, not {shape[1]}")
    _expect(codes, stored, ("F8_E4M3", "I8", "U8", "I32"), (shape[0], shape[1] // per_element))
    if stored[scales].shape != blocks.grid(shape) or scale_kind not in dtypes:
        raise CheckpointError(
            f"tensor {scales} is {scale_kind} {list(stored[scales].shape)}, but blocks of {list(blocks[1:3])} "
            f"need scales of {list(blocks.grid(shape))} in {' or '.join(dtypes)}"
        )
    names = {"codes": codes, "scales": scales}
    if compressed and f"{module}.weight_shape" in stored:
        names["shape"] = f"{module}.weight_shape"
    return Layout(shape, Scaled(blocks), names)


def _trellis(module: str, shape: tuple[int, ...], stored: Mapping[str, Stored]) -> Layout:
    names, (outputs, inputs) = {"trellis": f"{module}.trellis"}, map(padded, shape)
    words = stored[names["trellis"]].shape[-1:]
    _expect(names["trellis"], stored, ("I16",), (inputs // 16, outputs // 16, *(words or [0])))
    for role, size in ("suh", inputs), ("svh", outputs):
        name = names[role] = _scale(names["trellis"], [f"{module}.{role}", f"{module}.{role[:2]}"], stored)
        signs = not name.endswith(role)
        _expect(name, stored, ("I16",) if signs else ("F16",), (size // 16 if signs else size,))
    codebook: Codebook = "mcg" if f"{module}.mcg" in stored else "mul1" if f"{module}.mul1" in stored else "3inst"
    if codebook != "3inst":
        marker = names[codebook] = f"{module}.{codebook}"
        _expect(marker, stored, ("I32", "U32"), (1,) if stored[marker].shape else ())
    if (bits := words[0] / 16) not in RATES[codebook]:
        raise CheckpointError(f"tensor {names['trellis']} has {bits:g} bits, which the {codebook} codebook lacks")
    return Layout(shape, Trellised(bits, codebook), names)
