"""Block FP8, MXFP8 and MXFP4 matrices, which are expanded to the model's dtype as they are read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, uint8

from samebits.checkpoint.files import CheckpointError, Stored
from samebits.ops.formats import decode, decode_scales

_CODES = {"F8_E4M3": "e4m3", "I8": "e2m1", "U8": "e2m1"}
_SCALES = ("F32", "BF16", "F8_E8M0", "U8")


class Quantized(NamedTuple):
    codes: str
    scale: str  # the tensor's name
    block: tuple[int, int]

    def expand(self, weight: Tensor, scales: Tensor) -> Tensor:
        """In fp32. Every scale multiplies, whatever its name. The last blocks may be cut short."""
        values = decode(weight.view(uint8), self.codes)
        spread = decode_scales(scales).repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
        return values.mul_(spread[: values.shape[0], : values.shape[1]])


def settings(options: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The config's `quantization_config`."""
    return options.get("quantization_config") or (options.get("text_config") or {}).get("quantization_config")


def fp8_block(options: Mapping[str, Any]) -> tuple[int, int]:
    """The block size is never guessed from shapes, since a ragged grid can divide them evenly."""
    quantization = settings(options) or {"quant_method": "fp8"}
    if quantization.get("quant_method") not in ("fp8", "mxfp8"):
        raise CheckpointError(f"quantization {quantization.get('quant_method')!r} is not supported; fp8 and mxfp8 are")
    rows, columns = quantization.get("weight_block_size") or (128, 128)
    return rows, columns


def recognise(
    name: str, shape: tuple[int, ...], stored: Mapping[str, Stored], block: tuple[int, int]
) -> Quantized | None:
    """How the matrix `name` is quantized, if it is. The tensors decide: configs' lists of exceptions have errors."""
    codes = _CODES.get(stored[name].dtype)
    if codes is None or len(shape) != 2:
        return None
    names = f"{name}_scale_inv", f"{name.removesuffix('weight')}scale"
    scale = next((each for each in names if each in stored), None)
    if scale is None:
        raise CheckpointError(f"tensor {name} is {stored[name].dtype}, but its scale {' or '.join(names)} is missing")
    block = block if codes == "e4m3" else (1, 32)
    grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
    if stored[scale].shape != grid or stored[scale].dtype not in _SCALES:
        found = f"{stored[scale].dtype} {list(stored[scale].shape)}"
        raise CheckpointError(f"tensor {scale} is {found}, but blocks of {list(block)} need scales of {list(grid)}")
    return Quantized(codes, scale, block)
