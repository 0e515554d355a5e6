"""How tokens are drawn, and when to stop."""

import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samebits.models.checks import check_temperature

MAX_N, MAX_TOP_LOGPROBS = 65536, 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The filters limit which token is drawn, in the order top-k, top-p, min-p. They never change a log-prob."""

    max_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    n: int = 1
    seed: int | None = None  # None draws a fresh one for each prompt
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False  # go on past the checkpoint's own stop tokens
    logprob_temperature: float | None = None  # by default `temperature`, or 1 when greedy
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    adapter: str | None = None  # by name; None is the default one if the model has it, and "base" is none

    def __post_init__(self) -> None:
        self._integer("max_tokens", 0 if self.prompt_logprobs else 1, 2**63 - 1)
        self._integer("top_k", -1, 2**31 - 1)
        self._integer("n", 1, MAX_N)
        self._integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
        if self.seed is not None:
            self._integer("seed", -(2**63), 2**64 - 1)
        if self.temperature != 0:
            check_temperature(self.temperature, "temperature, unless it is 0,")
        if self.logprob_temperature is not None:
            check_temperature(self.logprob_temperature, "logprob_temperature")
        if not (isinstance(self.top_p, numbers.Real) and 0 < float(self.top_p) <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if not (isinstance(self.min_p, numbers.Real) and 0 <= float(self.min_p) <= 1):
            raise ValueError(f"min_p must be from 0 to 1, not {self.min_p!r}")
        self._set("stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise ValueError(f"stop must hold strings that are not empty, not {self.stop!r}")
        try:
            self._set("stop_token_ids", tuple(map(operator.index, self.stop_token_ids)))
        except TypeError:
            raise ValueError(f"stop_token_ids must be a list of integers, not {self.stop_token_ids!r}") from None
        if not isinstance(self.adapter, str | None):
            raise ValueError(f"adapter must be a name, not {self.adapter!r}")
        for name in ("ignore_eos", "prompt_logprobs"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _integer(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
            raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
        self._set(name, int(value))

    @property
    def scoring_temperature(self) -> float:
        return self.logprob_temperature or self.temperature or 1.0

    @property
    def filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)
