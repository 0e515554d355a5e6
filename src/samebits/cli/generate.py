"""`samebits generate`."""

import asyncio
import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer
from torch import Tensor

from samebits.chat.prompt import Prompt, takes_chats
from samebits.checkpoint import load
from samebits.checkpoint.devices import real_device
from samebits.cli.options import (
    Activations,
    Adapter,
    Device,
    Drafter,
    Dtype,
    Ep,
    IndexFormat,
    KvFormat,
    Source,
    Timeout,
    Tp,
    Transport,
    Trust,
    numerics,
)
from samebits.engine import Engine, Sampling
from samebits.parallel import Parallel, connect


def generate(
    source: Source,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The user's message, or - to read it from standard input.")
    ],
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT as it is, without the chat template.")] = False,
    ids: Annotated[bool, typer.Option("--ids", help="PROMPT is token ids, such as 1,15,7.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = Sampling.max_tokens,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = Sampling.temperature,
    top_k: Annotated[int, typer.Option(help="Draw from this many tokens. 0 is off.")] = Sampling.top_k,
    top_p: Annotated[float, typer.Option(help="Draw from this share of the probability. 1 is off.")] = Sampling.top_p,
    min_p: Annotated[float, typer.Option(help="Least chance, over the best token's. 0 is off.")] = Sampling.min_p,
    n: Annotated[int, typer.Option("-n", "--n", help="How many rollouts.")] = 1,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same tokens.", show_default="fresh")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Stop at this text. May be repeated.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each rollout, with log-probs, as a line of JSON.")
    ] = False,
    drafter: Drafter = None,
    adapter: Adapter = None,
    device: Device = None,
    dtype: Dtype = None,
    kv: KvFormat = None,
    index: IndexFormat = None,
    activations: Activations = None,
    trust_remote_code: Trust = False,
    tp: Tp = 1,
    ep: Ep = None,
    timeout: Timeout = Parallel.timeout,
    transport: Transport = None,
) -> None:
    """Answer a prompt. A model without a tokenizer takes --ids and prints token ids."""
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        n=n,
        seed=seed,
        stop=stop or (),
    )
    layout = Parallel(tp=tp, ep=ep, timeout=timeout, transport=transport)
    mesh = connect(layout, place := real_device(device, layout))
    text = mesh.first(lambda: sys.stdin.buffer.read().decode("utf-8-sig")) if prompt == "-" else prompt
    if not text:
        raise ValueError("the prompt is empty")
    request: Prompt = _token_ids(text) if ids else text
    model = load(
        source,
        device=place,
        dtype=dtype,
        numerics=numerics(kv, index, activations),
        adapter=adapter,
        parallel=mesh,
        trust_remote_code=trust_remote_code,
    )
    if not ids and model.tokenizer is None:
        raise ValueError(f"{source} has no tokenizer; give token ids with --ids")
    if not (ids or raw) and takes_chats(model):
        request = [{"role": "user", "content": text}]
    engine = Engine(model, drafter=drafter)
    if n == 1 and not as_json and model.tokenizer is not None:
        asyncio.run(_print_as_it_comes(engine, request, sampling))
        return
    for rollout in engine.generate([request], sampling):
        if as_json:
            print(json.dumps(asdict(rollout), default=Tensor.tolist))
        else:
            print(f"--- {rollout.index} ---\n" * (n > 1), end="")
            print(" ".join(map(str, rollout.token_ids)) if model.tokenizer is None else rollout.text)


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError as error:
        raise ValueError(f"with --ids, the prompt must be integers: {error}") from error


async def _print_as_it_comes(engine: Engine, prompt: Prompt, sampling: Sampling) -> None:
    async for delta in engine.stream(prompt, sampling):
        print(delta.text, end="", flush=True)
    print()
