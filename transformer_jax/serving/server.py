"""The listening socket and the signals. It needs no JAX, so it answers while the models load."""

import contextlib
import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from transformer_jax.errors import InputError
from transformer_jax.progress import log
from transformer_jax.serving import connections
from transformer_jax.serving.origins import with_origin_checks

_STARTING = JSONResponse({"error": "the server is starting; try again"}, 503, {"Retry-After": "5"})


class Server:
    """Serves `app` from a thread of its own. Until that is set, every request gets status 503."""

    def __init__(self, bound: socket.socket, host: str, origins: Sequence[str]) -> None:
        address, port = bound.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self.app: ASGIApp = _STARTING
        checked = with_origin_checks(self._handle, origins, host if ipaddress.ip_address(address).is_loopback else None)
        config = uvicorn.Config(
            checked,
            interface="asgi3",
            http=connections.Connection,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,  # It would show a text that a client has put in the address.
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([bound],), name="http")
        self._thread.start()

    def run(self, app: ASGIApp) -> None:
        """Until SIGTERM or Ctrl-C."""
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
    connections.raise_file_limit()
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
