"""One line of the table."""

from dataclasses import dataclass, field

# Measured on an H100: a device-to-device copy, and a large bf16 matrix product.
BYTES_A_SECOND, FLOPS = 3.0e12, 800e12


def floor(flops: float = 0, moved: float = 0) -> float:
    return max(flops / FLOPS, moved / BYTES_A_SECOND)


@dataclass
class Result:
    """Times are in seconds. `floor`, `target` and `quoted` hold for an H100 only."""

    work: str
    ours: float
    floor: float | None = None
    target: float | None = None
    peers: dict[str, float] = field(default_factory=dict)  # timed in this run
    quoted: dict[str, float] = field(default_factory=dict)  # timed in an earlier run, with torch 2.11 and triton 3.6
