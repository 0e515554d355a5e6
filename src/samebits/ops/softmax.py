"""Log-probs. The one definition: fp32 `log_softmax(logits / temperature)` over the whole vocabulary."""

import torch
from torch import Tensor

from samebits.ops.backend import require, runs_kernels, with_kernel
from samebits.ops.matmul import linear


def logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    """The log-probs of `tokens [rows, n]`, for fp32 `logits [rows, vocabulary]` and `temperature [rows]`."""
    require(logits.ndim == 2 and logits.dtype == torch.float32, "logits must be fp32 [rows, vocabulary]")
    require(tokens.ndim == 2 and len(tokens) == len(logits), "tokens must be [rows, n]")
    require(temperature.shape == logits.shape[:1] and temperature.dtype == logits.dtype, "temperature: fp32 [rows]")
    return _logprobs(logits, tokens, temperature)


def linear_logprobs(x: Tensor, weight: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    """`logprobs(linear(x, weight, fp32=True), ...)`, holding at most 1 GiB of logits (32 MiB on CPU)."""
    logits = 1 << 28 if runs_kernels(x.device) else 1 << 23
    step = max(16, 1 << (logits // len(weight)).bit_length() - 1)
    chunks = zip(x.split(step), tokens.split(step), temperature.split(step), strict=True)
    return torch.cat([logprobs(linear(rows, weight, fp32=True), *rest) for rows, *rest in chunks])


@with_kernel("softmax.logprobs")
def _logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    return (logits.contiguous() / temperature[:, None]).log_softmax(1).gather(1, tokens.long())
