"""What every request passes through: its id, the key, the body's limits, and an end when its client leaves."""

import asyncio
import contextlib
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.server.access import authorize
from samebits.server.bodies import refusal
from samebits.server.errors import ApiError
from samebits.server.settings import Settings
from samebits.server.uploads import read_body

_OPEN = ("/health", "/metrics")  # to callers without the key
_ID = re.compile(r"[!-~]{1,128}")


class Gate:
    """A route finds `request.state.id`, and `request.state.held`: an `ExitStack` that closes after the response.

    Its task is cancelled if the client disconnects first.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started = Headers(scope=scope), False
        given = headers.get("x-request-id", "")
        request_id = given if _ID.fullmatch(given) else secrets.token_hex(16)

        async def stamp(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, message["headers"] = True, [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            if scope["path"] not in _OPEN:
                authorize(headers, scope["server"][0], self.settings.api_key)
            body = await read_body(headers, receive, self.settings)
            with contextlib.ExitStack() as held:
                scope["state"] = {"id": request_id, "held": held}
                await _answer(self.app, scope, body, receive, stamp)
        except Exception as error:
            if started:
                raise
            await refusal(ApiError.of(error, request_id))(scope, receive, stamp)


async def _answer(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    unread: list[Message] = [{"type": "http.request", "body": body}]
    answer, left, unfinished = asyncio.current_task(), asyncio.ensure_future(receive()), True
    assert answer is not None

    async def replay() -> Message:
        return unread.pop() if unread else await asyncio.Future()

    async def finish(message: Message) -> None:
        nonlocal unfinished
        if message["type"] == "http.response.body" and not message.get("more_body"):
            unfinished = False  # from here on, `receive` reports a disconnect in any case
        await send(message)

    left.add_done_callback(lambda _: unfinished and answer.cancel())
    try:
        await app(scope, replay, finish)
    except asyncio.CancelledError:
        if not left.done():
            raise
    finally:
        unfinished = False
        left.cancel()
