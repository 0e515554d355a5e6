"""SmolLM2-135M and the tiny sparse models on CPU, beside transformers and PEFT."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

import samebits
from benchmarks.models import generate_ours, generate_theirs
from benchmarks.result import Result
from benchmarks.timing import wall_seconds
from samebits import ops
from samebits.check.oracle import load_oracle, oracle_scores
from samebits.checkpoint.conversion import convert
from samebits.checkpoint.writing import FORMATS
from samebits.ops.trellis import Trellis

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _sizes(label: str, engine: samebits.Engine, oracle: Any, sizes: Sequence[tuple[int, int, int]]) -> Iterator[Result]:
    gc.collect()  # an earlier model's copies of its weights would take this one's room
    for batch, length, tokens in sizes:
        prompts = torch.randint(engine.model.vocab_size, (batch, length))
        ours = wall_seconds(partial(generate_ours, engine, prompts, tokens), 3)
        peers = {"transformers": wall_seconds(partial(generate_theirs, oracle, prompts, tokens), 3)} if oracle else {}
        yield Result(f"{label} on CPU, {batch:,} x ({length:,} + {tokens})", ours, peers=peers)


def _beside(source: str, **options: Any) -> tuple[samebits.Engine, Any]:
    model = samebits.load(source, device="cpu", **options)
    return samebits.Engine(model, prefix_cache=False), load_oracle(source, model, model.dtype)


def generation() -> Iterator[Result]:
    yield from _sizes("SmolLM2-135M", *_beside(SMALL), [(8, 40, 64), (1, 40, 64), (1, 2048, 1)])


def untuned() -> Iterator[Result]:
    """An odd batch, many short prompts, and mixed lengths, which transformers pads."""
    engine, oracle = _beside(SMALL)
    yield from _sizes("SmolLM2-135M", engine, oracle, [(33, 40, 16), (1000, 3, 1)])
    prompts = [torch.randint(1, engine.model.vocab_size, (length,)) for length in (3, 9, 20, 47, 100, 230, 500)]
    sampling, ids = samebits.Sampling(max_tokens=16, ignore_eos=True), pad_sequence(prompts, True, padding_side="left")
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": True, "top_k": 0, "pad_token_id": 0}
    theirs = wall_seconds(partial(oracle.generate, ids, attention_mask=ids > 0, **options), 3)
    ours = wall_seconds(partial(engine.generate, [each.tolist() for each in prompts], sampling, progress=False), 3)
    yield Result("SmolLM2-135M on CPU, 7 x (3 to 500 + 16)", ours, peers={"transformers": theirs})


def uncopied() -> Iterator[Result]:
    """What a weight costs once there is no room for copies. None is kept of one that is made in inference mode."""
    shape, int4 = (4096, 4096), ops.Blocks("int4", 1, 32, torch.bfloat16)
    with torch.inference_mode():
        weights: dict[str, Any] = {"bf16": torch.randn(shape).bfloat16()}
        for name, blocks in {"FP8": FORMATS["fp8"], "MXFP4": FORMATS["mxfp4"], "INT4": int4}.items():
            codes = torch.randint(127, (shape[0], shape[1] // blocks.per_byte), dtype=torch.uint8)
            scales = torch.full(blocks.grid(shape), 127, dtype=blocks.scale)
            weights[name] = ops.Quantized.of(codes, scales, blocks, torch.bfloat16)
        weights["EXL3"] = trellis = Trellis.zeros(shape, 4, "mcg", torch.bfloat16, "cpu")
        trellis.codes.random_()
    for name, weight in weights.items():
        for rows in 1, 512:
            seconds = wall_seconds(partial(ops.linear, torch.randn(rows, shape[1]).bfloat16(), weight), 11)
            yield Result(f"{name} 4096 x 4096 on CPU, no copy, rows: {rows}", seconds)


def formats() -> Iterator[Result]:
    yield from uncopied()
    sizes = [(1, 8, 32), (1, 512, 1)]
    for dtype in "bfloat16", "float32", "float16":
        yield from _sizes(f"SmolLM2-135M, {dtype},", *_beside(SMALL, dtype=dtype), sizes)
    for format in "fp8", "mxfp8", "mxfp4":
        with tempfile.TemporaryDirectory() as folder:
            convert(SMALL, Path(folder, format), format, device="cpu")
            engine = samebits.Engine(samebits.load(Path(folder, format), device="cpu"), prefix_cache=False)
        yield from _sizes(f"SmolLM2-135M, {format},", engine, None, sizes)


def sparse() -> Iterator[Result]:
    for name in "tiny-m3", "tiny-glm", "tiny-v4":
        yield from _sizes(name, *_beside(name), [(1, 40, 32), (1000, 8, 2), (1, 4000, 1)])


def _our_update(trainer: samebits.Trainer, rollouts: list[samebits.Rollout]) -> None:
    examples = [samebits.Example.from_rollouts(each, advantage=i % 2 - 0.5) for i, each in enumerate(rollouts)]
    trainer.forward_backward(examples, loss="grpo")
    trainer.step()


def _their_update(adapted: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor, tokens: int) -> None:
    logits = adapted(ids[:, :-1], use_cache=False, logits_to_keep=tokens).logits
    logprobs = logits.float().log_softmax(2).gather(2, ids[:, -tokens:, None])
    advantages = (torch.arange(len(ids)) % 2 - 0.5)[:, None, None]
    (-(logprobs - logprobs.detach()).exp() * advantages).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def training() -> Iterator[Result]:
    """Scoring, and the two halves of a GRPO step with LoRA of rank 16. transformers recomputes no layer."""
    import peft

    model = samebits.load(SMALL, device="cpu")
    oracle, ids = load_oracle(SMALL, model, model.dtype), torch.randint(model.vocab_size, (1, 1024))
    peers = {"transformers": wall_seconds(partial(oracle_scores, oracle, ids[0].tolist()), 3)}
    yield Result("SmolLM2-135M on CPU, scoring of 1,024", wall_seconds(partial(model.logprobs, ids), 3), peers=peers)

    engine, trainer = samebits.Engine(model, prefix_cache=False), samebits.Trainer(model, samebits.LoRA(16))
    adapted = peft.get_peft_model(oracle, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], 1e-5)
    prompts = torch.randint(model.vocab_size, (8, 40))
    rollouts = engine.generate(prompts.tolist(), samebits.Sampling(max_tokens=64, ignore_eos=True), progress=False)
    ids = torch.tensor([each.prompt_ids + each.token_ids for each in rollouts])
    peers = {"PEFT": wall_seconds(partial(_their_update, adapted, optimizer, ids, 64), 3)}
    ours = wall_seconds(partial(_our_update, trainer, rollouts), 3)
    yield Result("SmolLM2-135M on CPU, update on 8 x (40 + 64)", ours, peers=peers)
    peers = {"PEFT": wall_seconds(partial(generate_theirs, adapted, prompts, 64), 3)}
    ours = wall_seconds(partial(generate_ours, engine, prompts, 64), 3)
    yield Result("SmolLM2-135M on CPU, LoRA, 8 x (40 + 64)", ours, peers=peers)
