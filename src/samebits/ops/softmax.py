"""Log-probs. The one definition: fp32 `log_softmax(logits / temperature)` over the whole vocabulary."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops import fixed
from samebits.ops.backend import require, runs_kernels, with_kernel
from samebits.ops.coded import Weight, trainable
from samebits.ops.gradients import differentiating
from samebits.ops.lora import Factors, Lora, factors_of
from samebits.ops.matmul import input_gradient, linear


def logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    """The log-probs of `tokens [rows, n]`, for fp32 `logits [rows, vocabulary]` and `temperature [rows]`."""
    require(logits.ndim == 2 and logits.dtype == torch.float32, "logits must be fp32 [rows, vocabulary]")
    _check(logits, tokens, temperature)
    if differentiating(logits):
        return _Logprobs.apply(logits, tokens, temperature)
    return _logprobs(logits, tokens, temperature)[0]


def linear_logprobs(
    x: Tensor, weight: Weight, tokens: Tensor, temperature: Tensor, *, lora: Lora | None = None
) -> Tensor:
    """`logprobs(linear(x, weight, fp32=True), ...)`, holding about 2 GiB of logits (32 MiB on CPU), backward too."""
    _check(x, tokens, temperature)
    if tokens.shape[1] == 1 and differentiating(x) and not differentiating(trainable(weight), *factors_of(lora)):
        return _Sloped.apply(x, weight, tokens, temperature, lora)
    if differentiating(x, trainable(weight), *factors_of(lora)):
        return _Recomputed.apply(x, weight, *factors_of(lora), tokens, temperature, lora)
    pieces = _pieces(x, weight, lora)
    return torch.cat(
        [logprobs(linear(x[r], weight, fp32=True, lora=own), tokens[r], temperature[r]) for r, own in pieces]
    )


def _check(rows: Tensor, tokens: Tensor, temperature: Tensor) -> None:
    require(tokens.ndim == 2 and len(tokens) == len(rows), "tokens must be [rows, n]")
    require(temperature.shape == rows.shape[:1] and temperature.dtype == torch.float32, "temperature: fp32 [rows]")
    require(not differentiating(temperature), "temperature has no gradient")


def _pieces(x: Tensor, weight: Weight, lora: Lora | None) -> Iterator[tuple[slice, Lora | None]]:
    logits = 1 << 29 if runs_kernels(x.device) else 1 << 23
    step = max(16, 1 << (logits // len(weight)).bit_length() - 1)
    if lora is not None and lora.spans is not None:
        for rows, spans in lora.spans.groups(step):
            yield rows, lora._replace(slots=lora.slots[rows], spans=spans)
    else:
        for first in range(0, max(1, len(x)), step):
            yield slice(first, first + step), lora and lora._replace(slots=lora.slots[first : first + step])


@with_kernel("softmax.logprobs")
def _logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """Also returns what `_backward` can use again."""
    return fixed.in_blocks(_picked, logits, tokens, temperature), ()


def _picked(logits: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    return (logits.contiguous() / temperature[:, None]).log_softmax(1).gather(1, tokens.long())


@with_kernel("softmax.backward")
def _backward(
    logits: Tensor, tokens: Tensor, temperature: Tensor, summary: Sequence[Tensor], upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    return fixed.in_blocks(partial(_slopes, dtype), logits, tokens, temperature, upstream)


def _slopes(dtype: torch.dtype, logits: Tensor, tokens: Tensor, temperature: Tensor, upstream: Tensor) -> Tensor:
    upstream = upstream / temperature[:, None]
    out = (logits.contiguous() / temperature[:, None]).softmax(1).mul_(-fixed.total(upstream, 1)[:, None])
    return out.scatter_add_(1, tokens.long(), upstream).to(dtype)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
        out, summary = _logprobs(logits, tokens, temperature)
        ctx.save_for_backward(logits, tokens, temperature, *summary)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, tokens, temperature, *summary = ctx.saved_tensors
        return _backward(logits, tokens, temperature, summary, upstream, torch.float32), None, None


class _Sloped(torch.autograd.Function):
    """With a frozen head, a row's gradient is a multiple of one slope, which is taken while its logits are at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, tokens: Tensor, temperature: Tensor, lora: Lora | None) -> Tensor:
        results, slopes = [], []
        for rows, own in _pieces(x, weight, lora):
            operands = linear(x[rows], weight, fp32=True, lora=own), tokens[rows], temperature[rows]
            out, summary = _logprobs(*operands)
            dlogits = _backward(*operands, summary, torch.ones_like(out), x.dtype)
            del operands
            results.append(out)
            slopes.append(input_gradient(dlogits[:, None], weight[None], own)[:, 0])
        ctx.save_for_backward(torch.cat(slopes), trainable(weight))
        return torch.cat(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes, _ = ctx.saved_tensors
        return (slopes * upstream).to(slopes.dtype), None, None, None, None


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, a: Any, b: Any, tokens: Tensor, heat: Tensor, lora: Any) -> Tensor:
        ctx.save_for_backward(x, trainable(weight), a, b, tokens, heat)
        ctx.lora, ctx.weight = lora, weight
        return linear_logprobs(x, weight, tokens, heat, lora=lora)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights, tokens, heat), lora, dx = ctx.saved_tensors, ctx.lora, []
        leaf, a, b = (None if each is None else each.detach().requires_grad_(each.requires_grad) for each in weights)
        weight = ctx.weight if leaf is None else leaf
        if a is not None:
            lora = lora._replace(factors=dict.fromkeys(lora.factors, Factors(a, b)))
        for rows, own in _pieces(x, weight, lora):
            some = x[rows].detach().requires_grad_(x.requires_grad)
            with torch.enable_grad():
                logprobs(linear(some, weight, fp32=True, lora=own), tokens[rows], heat[rows]).backward(upstream[rows])
            dx.append(some.grad)
        found = (None if each is None else each.grad for each in (leaf, a, b))
        return torch.cat(dx) if x.requires_grad else None, *found, None, None, None
