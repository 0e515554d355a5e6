"""The distance from transformers. Equal bits on two paths say nothing about whether both are right."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.check.paths import count_differing
from samebits.checkpoint import tensors
from samebits.checkpoint.building import configure, plan_reading
from samebits.checkpoint.builtin import BUILTIN, is_builtin
from samebits.checkpoint.drawing import drawn_values
from samebits.checkpoint.files import Files
from samebits.checkpoint.matrices import values_of
from samebits.checkpoint.quantization import read_quantization, unquantized
from samebits.models import Model

LONGEST = 4608  # transformers holds heads x queries x keys


class Distance(NamedTuple):
    what: str
    compared: int
    differing: int
    median: float
    mean: float
    largest: float


def load_oracle(source: str | Path, model: Model, dtype: torch.dtype) -> Any:
    """transformers' model with the weights that `model` was loaded from, on its device. Quantized ones are expanded."""
    oracle = _load(source, model, dtype)
    for name, module in oracle.named_modules():
        if name.endswith("_a_layernorm"):  # transformers ignores the config's eps here
            module.variance_epsilon = model.numerics.latent_eps or oracle.config.get_text_config().rms_norm_eps
    return oracle


def _load(source: str | Path, model: Model, dtype: torch.dtype) -> Any:
    import transformers

    if not is_builtin(source):
        files = Files(source)
        options = files.json("config.json")
        weights = _expanded(files, options, model.device, dtype) if read_quantization(options).method else None
        if options["model_type"] == "kimi_k2":  # transformers knows it only by this name
            options["model_type"] = "deepseek_v3"
        config = transformers.AutoConfig.for_model(**unquantized(options))
        vision = hasattr(config, "vision_config")
        loader = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        if weights is None:
            oracle = loader.from_pretrained(
                files.folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
            )
        else:
            oracle = loader._model_mapping[type(config)].from_pretrained(
                None, config=config, dtype=dtype, state_dict=weights
            )
        oracle = oracle.to(model.device)
        # transformers 5.17 keeps DeepSeek-V4's norms in fp32, and then cannot run it in half precision.
        for name, weight in oracle.named_parameters():
            if config.model_type == "deepseek_v4" and ("norm" in name or "compressor" in name or "sinks" in name):
                weight.data = weight.data.to(dtype)
        return oracle
    config = transformers.AutoConfig.for_model(**unquantized(BUILTIN[str(source)]))
    with model.device:
        oracle = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, tensor in oracle.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            tensor.copy_(drawn_values(str(source), name, tuple(tensor.shape), model.device))
    return oracle


def _expanded(files: Files, options: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """By the checkpoint's names. transformers cannot read a ragged grid or EXL3."""
    stored = files.tensors()
    plan = plan_reading(*configure(options), stored, read_quantization(options))
    return {
        plan.spelling(name): (each if isinstance(each, Tensor) else values_of(each, dtype)).to("cpu", copy=True)
        for name, each in tensors.read(plan.layouts, stored, device)
    }


def _picked(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits[0].float().log_softmax(1).gather(1, tokens[0, :, None])[:, 0].cpu()


@torch.no_grad()
def oracle_scores(oracle: Any, sequence: Sequence[int]) -> Tensor:
    ids = torch.tensor([sequence], device=oracle.device)
    return _picked(oracle(ids[:, :-1], use_cache=False).logits, ids[:, 1:])


@torch.no_grad()
def _oracle_decode(oracle: Any, sequence: Sequence[int], tokens: int) -> Tensor:
    """The log-probs of the last `tokens`, one step at a time from a KV cache."""
    ids, cache, first, logits = torch.tensor([sequence], device=oracle.device), None, 0, []
    # The argument was renamed after transformers 5.17.
    name = "cache" if "cache" in inspect.signature(oracle.forward).parameters else "past_key_values"
    for stop in range(len(sequence) - tokens, len(sequence)):
        output = oracle(ids[:, first:stop], **{name: cache}, use_cache=True, logits_to_keep=1)
        cache, first = output[name], stop
        logits.append(output.logits)
    return _picked(torch.cat(logits, 1), ids[:, -tokens:])


def _distance(what: str, a: Sequence[Tensor], b: Sequence[Tensor]) -> Distance:
    left, right = torch.cat(list(a)), torch.cat(list(b))
    gaps = (left - right).abs()
    return Distance(
        what, len(gaps), count_differing(left, right), *map(float, (gaps.median(), gaps.mean(), gaps.max()))
    )


def caveats(source: str | Path, model: Model) -> Iterator[str]:
    """Why the gap may be large though neither side is wrong."""
    if model.numerics.kv or model.numerics.index or model.numerics.activations:
        yield "transformers rounds no cache or operand; compare with --kv none --index none --activations none"
    options = {} if is_builtin(source) else Files(source).json("config.json")
    if options.get("indexer_rope_interleave") not in (None, options.get("model_type") == "glm_moe_dsa"):
        yield "transformers ignores this config's indexer_rope_interleave, so it selects other keys"


def distances(source: str | Path, model: Model, sequences: Sequence[Sequence[int]], tokens: int) -> Iterator[Distance]:
    """Ours and transformers' own against transformers in float32, and its decode against its rescoring."""
    sequences, dtype = [sequence[-LONGEST:] for sequence in sequences], str(model.dtype).removeprefix("torch.")
    tokens = min(tokens, LONGEST - 1)
    oracle = load_oracle(source, model, model.dtype)
    theirs = exact = [oracle_scores(oracle, sequence) for sequence in sequences]
    decoded = [_oracle_decode(oracle, sequence, tokens) for sequence in sequences]
    if model.dtype != torch.float32:
        del oracle
        oracle = load_oracle(source, model, torch.float32)
        exact = [oracle_scores(oracle, sequence) for sequence in sequences]
    yield _distance(f"samebits {dtype} vs oracle", model.logprobs(sequences), exact)
    if model.dtype != torch.float32:
        yield _distance(f"transformers {dtype} vs oracle", theirs, exact)
    yield _distance("transformers decode vs rescoring", decoded, [scores[-tokens:] for scores in theirs])
