"""Checks of the arguments that several entry points take."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6


def token_list(tokens: Iterable[int], what: str) -> list[int]:
    try:
        if isinstance(tokens, bytes | Set | Mapping):
            raise TypeError
        return list(map(operator.index, tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens))
    except TypeError:
        raise ValueError(f"{what} must be a list of integer token ids") from None


def check_temperature(value: Any, what: str) -> None:
    if not (isinstance(value, numbers.Real) and MIN_TEMPERATURE <= float(value) <= MAX_TEMPERATURE):
        raise ValueError(f"{what} must be from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}, not {value!r}")


def batch_tokens(given: int | None, device: torch.device, what: str) -> int:
    """The most rows in one forward pass."""
    if given is None:
        return 1024 if device.type == "cpu" else 8192
    return check_count(given, what)


def check_count(value: Any, what: str, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        wanted = "a positive integer" if least == 1 else f"an integer of {least} or more"
        raise ValueError(f"{what} must be {wanted}, not {value!r}")
    return int(value)


def check_amount(value: Any, what: str, *, zero: bool = True, below: float = math.inf) -> float:
    """A finite number that is not negative."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < below and (zero or float(value))):
        bounds = ("0 or more" if zero else "above 0") + (
            " and finite" if below == math.inf else f" and below {below:g}"
        )
        raise ValueError(f"{what} must be {bounds}, not {value!r}")
    return float(value)
