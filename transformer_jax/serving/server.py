"""The listening socket, with limits on connections and on the web origins that may use it.

This module does not import JAX, so the server answers while the models are still loading.
"""

import asyncio
import contextlib
import ipaddress
import re
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from transformer_jax.errors import InputError
from transformer_jax.progress import log

CLIENT_SECONDS = 30  # The time that a client has to read its last response and send a complete request.
SHUTDOWN_SECONDS = 20  # Kubernetes kills a process 30 s after SIGTERM.
MAX_CONNECTIONS = 4096
_ANY_ORIGIN = "*"
_STARTING = JSONResponse({"error": "the server is starting; try again"}, 503, {"Retry-After": "5"})


class Server:
    """Serves `app` from a background thread. Until `app` is set, every request gets status 503."""

    def __init__(self, bound: socket.socket, host: str, origins: Sequence[str]) -> None:
        address, port = bound.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self.app: ASGIApp = _STARTING
        checked = _with_origin_checks(
            self._handle, origins, host if ipaddress.ip_address(address).is_loopback else None
        )
        config = uvicorn.Config(
            checked,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,  # The log would show any text that a client has put in the URL.
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([bound],), name="http")
        self._thread.start()

    def run(self, app: ASGIApp) -> None:
        """Serves `app` until SIGTERM or Ctrl-C."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._uvicorn.handle_exit)
        # A request takes the GIL many times, and would wait 5 ms each time for a thread that traces or splits text.
        sys.setswitchinterval(0.001)
        self.app = app
        log.info("Serving on %s", self.url)
        while self._thread.is_alive():
            self._thread.join(0.2)  # A signal that another thread receives would not wake this one.

    def stop(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


@contextlib.contextmanager
def listening(host: str, port: int, origins: Sequence[str] = ()) -> Iterator[Server]:
    _raise_file_limit()
    with contextlib.ExitStack() as stack:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            bound = stack.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            bound.bind(address)
            bound.listen()
        except OSError as error:
            raise InputError(f"cannot serve on {host}, port {port}: {error.strerror}; set --host or --port") from error
        server = Server(bound, host, origins)
        stack.callback(server.stop)
        yield server


# Limits on connections. By itself, uvicorn waits forever for a client that does not send or does not read.


class Connection(H11Protocol):
    """Aborting a connection looks like a client disconnect, so it also cancels the request's work."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        # Close the oldest idle connection before file descriptors run out, which would break /health too.
        if len(self.connections) > min(MAX_CONNECTIONS, _file_limit() // 2):
            idle = (other for other in self.connections if isinstance(other, Connection) and other._is_idle)
            min(idle, key=lambda other: other._timer_started).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        if self in self.connections:
            self._start_timer()
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(SHUTDOWN_SECONDS, self.transport.abort)

    @property
    def _is_idle(self) -> bool:
        return self._waits_for_client and not self.transport.is_closing()

    @property
    def _waits_for_client(self) -> bool:
        return not self.cycle or self.cycle.more_body or self.cycle.response_complete or self.flow.write_paused

    def _start_timer(self) -> None:
        self._timer_started, self._timer = time.monotonic(), self.loop.call_later(CLIENT_SECONDS, self._time_out)

    def _time_out(self) -> None:
        if self._waits_for_client:
            self.transport.abort()
        else:
            self._start_timer()


def _raise_file_limit() -> None:
    """The usual soft limit is 1,024, and the hard one far higher."""
    hard, wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2 * MAX_CONNECTIONS
    if _file_limit() < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )


def _file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2 * MAX_CONNECTIONS if soft == resource.RLIM_INFINITY else soft


# Allowed origins. Any web page that the server's user visits can make the browser send requests to the server.


def _with_origin_checks(app: ASGIApp, origins: Sequence[str], loopback_name: str | None) -> ASGIApp:
    """Refuses cross-origin requests, except from `origins`, which get CORS headers.

    A server on a loopback address, given as `loopback_name`, also refuses a foreign Host header, to prevent DNS
    rebinding. A server on any other address cannot know its host names.
    """
    allowed = [_normalize_origin(origin) for origin in origins]
    names = {loopback_name and loopback_name.lower(), *(_host_name(origin.partition("://")[2]) for origin in allowed)}
    with_cors = CORSMiddleware(app, allowed, allow_methods=["GET", "HEAD", "POST"], allow_headers=["*"])
    if _ANY_ORIGIN in allowed:
        return with_cors

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if loopback_name and _host_name(host) not in names and not _needs_no_dns(_host_name(host)):
            await _forbidden(f"the host {host!r:.80}")(scope, receive, send)
        elif origin and origin not in allowed and origin.partition("://")[2] != host:
            await _forbidden(f"the origin {origin!r:.80}")(scope, receive, send)
        else:
            await (with_cors if allowed else app)(scope, receive, send)

    return checked


def _normalize_origin(origin: str) -> str:
    plain = origin.lower().removesuffix("/")
    if plain != _ANY_ORIGIN and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*\s]+", plain):
        raise InputError(f"--allow-origin takes a scheme and a host, as in https://example.org, or *; not {origin!r}")
    return plain.removesuffix({"http": ":80", "https": ":443"}.get(plain.partition(":")[0], ""))


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")


def _needs_no_dns(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return True


def _forbidden(what: str) -> JSONResponse:
    return JSONResponse({"error": f"{what} is not allowed; start the server with --allow-origin for it"}, 403)
