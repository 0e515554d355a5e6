"""Shapes that the GPU kernels cannot take. The references take any."""

from samebits.ops.backend import require
from samebits.ops.formats import Format
from samebits.ops.scaled import Blocks


def check_row(width: int) -> None:
    require(width % 8 == 0, f"on a GPU, widths must be multiples of 8, and one is {width}")


def check_codes(width: int, blocks: Blocks) -> None:
    step = 16 * blocks.per_byte
    require(width % step == 0, f"on a GPU, a packed weight's inputs must be a multiple of {step}, not {width}")
    fits = blocks.columns % (8 * blocks.per_byte**2) == 0
    require(fits, f"on a GPU, a scale for {blocks.columns} columns of {blocks.codes} is too fine")


def check_head(width: int) -> None:
    require(width in (16, 32, 64, 128, 256), f"on a GPU, a head's width must be 16, 32, 64, 128 or 256, not {width}")


def check_block(keys: int) -> None:
    require(keys in (16, 32, 64, 128), f"on a GPU, a block must hold 16, 32, 64 or 128 keys, not {keys}")


def check_latent(width: int, format: Format | None) -> None:
    require(
        width in (16, 32, 64, 128, 256, 512), f"on a GPU, a latent must be a power of 2 from 16 to 512, not {width}"
    )
    fits = format is None or (format.codes == "e4m3" and format.group >= 16)
    require(fits, f"on a GPU, a packed latent must be FP8 with a scale for 16 channels or more, not {format}")


def check_streams(count: int) -> None:
    require(count in (2, 4, 8), f"on a GPU, hyper-connections take 2, 4 or 8 streams, not {count}")
