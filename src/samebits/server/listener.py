"""The socket, and the server's end."""

import asyncio
import gc
import socket
import sys
from collections.abc import Sequence

import uvicorn
from fastapi import APIRouter

from samebits.server.app import build_app
from samebits.server.service import Service

_BEAT = 2.0  # seconds between words to the other ranks
_LAST_WORDS = 2  # seconds, for aborted requests to send what they have


def bind(host: str, port: int) -> socket.socket:
    """Taken before the model loads, so that a busy port is reported at once. Connections are refused until ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def favour_latency() -> None:
    """For a process that does nothing but serve, once it has warmed up."""
    gc.freeze()  # a full collection would otherwise stop all streams to walk through the libraries' objects
    gc.set_threshold(100_000)  # above what the requests in flight hold: they make no cycles, so walking them is waste
    sys.setswitchinterval(0.0005)  # each PyTorch call gives up the GIL, and a template would then keep it for 5 ms


class Listener(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no new request. Those in flight get `drain_seconds`, and are then aborted."""

    def __init__(self, service: Service, more: Sequence[APIRouter] = (), access_log: bool = False) -> None:
        self.service = service
        config = uvicorn.Config(
            build_app(service, more),
            lifespan="off",
            ws="none",
            access_log=access_log,
            log_level="info" if access_log else "warning",
            server_header=False,
            proxy_headers=False,
            backlog=8192,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that none is closed under a new request
            timeout_graceful_shutdown=round(service.settings.drain_seconds) + _LAST_WORDS,
        )
        super().__init__(config)
        self.server_state.tasks = service.unfinished  # uvicorn adds its requests, and waits for them all

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Raises if it ends because a rank was lost."""
        backend, beating = self.service.backend, asyncio.create_task(self._beat())
        try:
            await super().serve(sockets)
        finally:
            beating.cancel()
            await asyncio.to_thread(backend.close)
        if backend.lost:
            raise backend.lost

    async def _beat(self) -> None:
        backend, mesh = self.service.backend, self.service.model.mesh
        while mesh.size > 1:
            backend.beat()
            await asyncio.sleep(min(_BEAT, mesh.layout.timeout / 4))
            self.should_exit |= backend.lost is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        abort = self.service.backend.engine.abort
        deadline = asyncio.get_running_loop().call_later(self.service.settings.drain_seconds, abort)
        await super().shutdown(sockets)
        deadline.cancel()
