"""The routes, behind the gate."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from samebits.server import openai
from samebits.server.bodies import refusal, reply
from samebits.server.errors import ApiError
from samebits.server.gate import Gate
from samebits.server.service import Service


def build_app(service: Service, more: Sequence[APIRouter] = ()) -> ASGIApp:
    """Completions go around FastAPI, whose layers would be a good part of a short request's cost."""
    completions, routers = openai.routes(service)
    others = _others(service, [*routers, *more])

    async def complete(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            raise HTTPException(405, headers={"Allow": "POST"})
        response = await completions[scope["path"]](Request(scope, receive))
        await response(scope, receive, send)

    gated = Gate(complete, service.settings)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (gated if scope["path"] in completions else others)(scope, receive, send)

    return app


def _others(service: Service, routers: Sequence[APIRouter]) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, settings=service.settings)

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        return refusal(ApiError.of(error, request.state.id))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return refusal(ApiError.invalid(error.errors()[0]))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def check_health() -> Response:
        await service.health.check()
        return reply({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for router in routers:
        app.include_router(router)
    return app
