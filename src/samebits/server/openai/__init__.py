"""OpenAI's API, with vLLM's extensions."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from samebits.server.openai import chat, completions, models, tokens
from samebits.server.openai.logprobs import Vocabulary
from samebits.server.service import Service

Route = Callable[[Request], Awaitable[Response]]


def routes(service: Service) -> tuple[dict[str, Route], list[APIRouter]]:
    """The two kinds of completion by their paths, and the rest."""
    vocabulary = Vocabulary(service.model.tokenizer)
    completing: dict[str, Route] = {
        "/v1/completions": partial(completions.complete, service, vocabulary),
        "/v1/chat/completions": partial(chat.complete, service, vocabulary),
    }
    return completing, [models.router(service), tokens.router(service, vocabulary)]
