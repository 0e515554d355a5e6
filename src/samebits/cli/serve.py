"""`samebits serve`."""

import signal
import sys
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.chat.dialects import FORMATS
from samebits.checkpoint import load
from samebits.checkpoint.adapters import read_adapter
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
from samebits.engine import Engine
from samebits.models.checks import batch_tokens, check_count
from samebits.parallel import Parallel
from samebits.parallel.job import job_rank
from samebits.server.settings import Settings

_batch, _limits, _adapters, _training = (
    partial(typer.Option, rich_help_panel=panel) for panel in ("Batching", "Limits", "Adapters", "The Tinker API")
)


def serve(
    source: Source,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes a free one.")] = 8000,
    name: Annotated[
        str | None, typer.Option("--served-name", "--served-model-name", help="For requests.", show_default="MODEL")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="SAMEBITS_API_KEY", help="A key that clients must send.", show_default="none")
    ] = None,
    tool_format: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(FORMATS)}.", show_default="the chat template's")
    ] = None,
    access_log: Annotated[bool, typer.Option("--access-log", help="Print a line for each request.")] = False,
    drafter: Drafter = None,
    memory_share: Annotated[
        float | None, _batch(help="The cache's share of free GPU memory.", show_default="0.9; with --train 0.5")
    ] = None,
    cache_tokens: Annotated[int | None, _batch(help="The cache's size, in place of --memory-share.")] = None,
    max_running: Annotated[int, _batch(help="Sequences in a step.")] = 256,
    max_batch_tokens: Annotated[int | None, _batch(help="Tokens in a step.", show_default="8192; on CPU 1024")] = None,
    max_mixed_tokens: Annotated[
        int | None,
        _batch(help="Prompt tokens in a step that also decodes.", show_default="a quarter of --max-batch-tokens"),
    ] = None,
    context_length: Annotated[
        int | None,
        _limits("--context-length", "--max-model-len", help="Of a prompt and its reply.", show_default="what fits"),
    ] = None,
    max_queue: Annotated[int, _limits(help="Sequences running or waiting; more get 429.")] = Settings.max_queue,
    max_body_mib: Annotated[float, _limits(help="The largest request, packed or unpacked.")] = Settings.max_body_mib,
    chunks_per_second: Annotated[
        int, _limits(help="For all streams together. Beyond it, a chunk has several tokens.")
    ] = Settings.chunks_per_second,
    drain_seconds: Annotated[float, _limits(help="Time for requests to end after SIGTERM.")] = Settings.drain_seconds,
    stall_seconds: Annotated[
        float, _limits(help="Time without a step until /health fails; also, for a body to arrive.")
    ] = Settings.stall_seconds,
    lora: Annotated[
        list[str] | None, _adapters(metavar="NAME=DIR", help="An adapter to serve as NAME. May be repeated.")
    ] = None,
    adapter_dir: Annotated[
        Path | None, _adapters(exists=True, file_okay=False, help="Let clients load the adapters in this folder.")
    ] = None,
    train: Annotated[
        Path | None, _training(file_okay=False, help="Serve it too, with checkpoints in this folder.")
    ] = None,
    max_models: Annotated[int, _training(help="Models that clients may train at once.")] = Settings.max_models,
    max_samplers: Annotated[int, _training(help="Samplers' weights that stay in memory.")] = Settings.max_samplers,
    session_seconds: Annotated[
        float, _training(min=30, help="Time without a heartbeat until a client's models are dropped.")
    ] = Settings.session_seconds,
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
    """Serve OpenAI's API, with vLLM's extensions, and with --train the Tinker API."""
    # The web libraries take time to import, and no other command needs them.
    from samebits.server.listener import Listener, bind, favour_latency, url_of
    from samebits.server.openai import models
    from samebits.server.service import Service

    settings = Settings(
        name=source if name is None else name,
        api_key=api_key,
        adapter_dir=adapter_dir,
        tool_format=tool_format,
        max_queue=max_queue,
        max_body_mib=max_body_mib,
        chunks_per_second=chunks_per_second,
        drain_seconds=drain_seconds,
        stall_seconds=stall_seconds,
        max_models=max_models,
        max_samplers=max_samplers,
        session_seconds=session_seconds,
    )
    named = [_name_and_folder(pair, settings.name) for pair in lora or ()]
    if train and tp > 1:
        raise ValueError("--train cannot be used with --tp; spread the experts with --ep")
    routers = [] if train is None else [_tinker(train)]
    bound = None if job_rank() else bind(host, port)
    model = load(
        source,
        device=device,
        dtype=dtype,
        numerics=numerics(kv, index, activations),
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        parallel=Parallel(tp=tp, ep=ep, timeout=timeout, transport=transport),
    )
    if context_length is not None:
        if check_count(context_length, "--context-length", 2) > model.max_length:
            raise ValueError(f"--context-length is {context_length}, and the model takes {model.max_length}")
        model.max_length = context_length
    rows = batch_tokens(max_batch_tokens, model.device, "--max-batch-tokens")
    engine = Engine(
        model,
        max_batch_tokens=rows,
        max_mixed_tokens=-(-rows // 4) if max_mixed_tokens is None else max_mixed_tokens,
        max_running=max_running,
        drafter=drafter,
        cache_tokens=cache_tokens,
        memory_share=(0.5 if train else 0.9) if memory_share is None else memory_share,
    )
    service = Service(engine, settings)
    if service.context < (context_length or 0):
        raise ValueError(f"--context-length is {context_length}, and the cache holds {service.context} tokens")
    model.max_length = service.context
    for each, folder in named:
        models.load(service.backend.state, each, folder, replace=False)
    engine.warm_up()
    favour_latency()
    if bound is None:
        _on_signals(signal.SIG_IGN)  # torchrun signals every rank, and rank 0 says when it has drained
        service.backend.follow()
        return
    listener = Listener(service, [router(service) for router in routers], access_log=access_log)
    _on_signals(listener.handle_exit)  # uvicorn drains, then raises the signal again
    bound.listen()
    print(f"serving {settings.name} at {url_of(bound)}, with a context of {service.context:,} tokens", flush=True)
    if api_key is None and not ip_address(bound.getsockname()[0]).is_loopback:
        print("warning: without --api-key, anyone who can reach this address can use the server", file=sys.stderr)
    listener.run([bound])


def _on_signals(handler: Any) -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, handler)


def _tinker(folder: Path) -> Callable[[Any], Any]:
    """What is wrong with it shows before the model loads."""
    from samebits.server.folder import Folder

    try:
        from samebits.server.tinker import router
    except ModuleNotFoundError as error:
        raise ValueError(f"--train needs the extra: pip install 'samebits[tinker]' ({error})") from None
    folder.expanduser().mkdir(parents=True, exist_ok=True)
    return partial(router, folder=Folder(folder))


def _name_and_folder(pair: str, served: str) -> tuple[str, str]:
    name, _, folder = pair.partition("=")
    if not (name and folder) or name == served:
        raise ValueError(f"--lora takes NAME=DIR, with a name other than the model's, not {pair!r}")
    read_adapter(folder)  # so that a slip shows before the model loads
    return name, folder
