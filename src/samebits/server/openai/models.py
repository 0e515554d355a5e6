"""The names that `model` takes, and the routes that add and remove adapters."""

import time
from pathlib import Path
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from samebits.checkpoint import load_adapter
from samebits.models.model import DEFAULT
from samebits.server.backend import State
from samebits.server.bodies import parse, reply
from samebits.server.errors import ApiError
from samebits.server.folder import Folder, known_as
from samebits.server.openai.fields import Fields, Object
from samebits.server.service import Service

MAX_ADAPTERS = 64


class _Unload(Fields):
    labels = ("lora_int_id",)
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class _Load(_Unload):
    neutral: ClassVar[Object] = {"is_3d_lora_weight": False}
    lora_path: str
    load_inplace: bool = False


def _unknown(name: str) -> ApiError:
    return ApiError(404, f"the model {name!r} does not exist; /v1/models lists those that do", code="model_not_found")


def adapter_named(service: Service, name: str | None) -> str | None:
    """For `Sampling.adapter`."""
    if not name or name == service.settings.name:
        return None
    if name == DEFAULT or name not in service.model.adapters:
        raise _unknown(name)
    return name


def load(state: State, name: str, source: Path | str, replace: bool) -> None:
    if name == DEFAULT:
        raise ApiError(400, f"an adapter needs a name other than {DEFAULT!r}")
    if name in state.model.adapters and not (replace and name in state.loaded):
        raise ApiError(400, f"the adapter {name!r} is loaded already" + "; set load_inplace" * (name in state.loaded))
    if len(state.loaded | {name}) > MAX_ADAPTERS:
        raise ApiError(400, f"{MAX_ADAPTERS} adapters are loaded; unload one first")
    load_adapter(state.model, source, name)
    state.loaded.add(name)


def _unload(state: State, name: str) -> None:
    if name not in state.loaded:
        raise ApiError(404, f"no adapter was loaded as {name!r}", code="model_not_found")
    state.model.unload_adapter(name)
    state.loaded.remove(name)


def router(service: Service) -> APIRouter:
    routes, served, started = APIRouter(), service.settings.name, int(time.time())
    root = service.settings.adapter_dir
    folder = None if root is None else Folder(root)

    def card(name: str) -> Object:
        about = {"id": name, "object": "model", "created": started, "owned_by": "samebits"}
        return about | {"parent": None if name == served else served, "max_model_len": service.context}

    def opened() -> Folder:
        if folder is None:
            raise ApiError(403, "clients may not change adapters: the server was started without --adapter-dir")
        return folder

    @routes.get("/v1/models")
    async def list_models() -> Response:
        names = [served, *(name for name in list(service.model.adapters) if name != DEFAULT)]
        return reply({"object": "list", "data": list(map(card, names))})

    @routes.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return reply(card(adapter_named(service, name) or served))

    @routes.post("/v1/load_lora_adapter")
    async def load_lora(request: Request) -> Response:
        allowed, fields = opened(), await parse(request, _Load)
        if fields.lora_name == served:
            raise ApiError(400, f"{served!r} is the model's own name", param="lora_name")
        with known_as(fields.lora_path, path := allowed.existing(fields.lora_path)):
            await service.backend.call(load, fields.lora_name, path, fields.load_inplace)
        return reply(card(fields.lora_name))

    @routes.post("/v1/unload_lora_adapter")
    async def unload_lora(request: Request) -> Response:
        opened()
        fields = await parse(request, _Unload)
        await service.backend.call(_unload, fields.lora_name)
        return reply({"id": fields.lora_name, "object": "model", "deleted": True})

    return routes
