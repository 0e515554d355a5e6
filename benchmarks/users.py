"""Clients of `/v1/completions`. They run in a process of their own, away from the server's GIL.

They share one event loop and do little there: hundreds of threads with `http.client` take longer than the server does.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Load:
    """Each user sends its prompts in turn. With a `prefix`, each prompt continues the user's conversation."""

    users: list[list[list[int]]]
    max_tokens: int
    stream: bool = True
    prefix: list[int] | None = None


@dataclass
class Exchange:
    start: float
    chunks: list[float]  # the times at which tokens came
    tokens: list[int]
    usage: dict


def _request(prompt: list[int], load: Load) -> bytes:
    body = {"prompt": prompt, "max_tokens": load.max_tokens, "ignore_eos": True, "return_token_ids": True}
    if load.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    content = json.dumps(body)
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )


async def _response(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Its JSON objects, as they come. The server never cuts an event between two of HTTP's chunks."""
    head = await reader.readuntil(b"\r\n\r\n")
    if length := head.partition(b"content-length: ")[2].partition(b"\r\n")[0]:
        body = await reader.readexactly(int(length))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the server answered {body.decode()}")
        yield body
        return
    while chunk := (await reader.readexactly(int(await reader.readline(), 16) + 2)).strip():
        for event in chunk.split(b"\n\n"):
            if event != b"data: [DONE]":
                yield event.removeprefix(b"data: ")


async def _user(connection: Connection, prompts: list[list[int]], load: Load) -> list[Exchange]:
    (reader, writer), history, exchanges = connection, load.prefix or [], []
    with closing(writer):
        for prompt in prompts:
            request, found = _request(history + prompt, load), Exchange(time.perf_counter(), [], [], {})
            writer.write(request)
            async for text in _response(reader):
                now, chunk = time.perf_counter(), json.loads(text)
                found.usage = chunk.get("usage") or found.usage
                for choice in chunk["choices"]:
                    found.chunks.append(now)
                    found.tokens += choice["token_ids"]
            exchanges.append(found)
            history = history + prompt + found.tokens if load.prefix else []
    return exchanges


def run(url: str, load: Load) -> list[Exchange]:
    async def together() -> list[list[Exchange]]:
        address = urlsplit(url)
        connections = [await asyncio.open_connection(address.hostname, address.port) for _ in load.users]
        return await asyncio.gather(*map(_user, connections, load.users, [load] * len(connections)))

    return [exchange for exchanges in asyncio.run(together()) for exchange in exchanges]
