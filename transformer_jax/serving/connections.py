"""Limits on connections. uvicorn would wait for ever for a client that does not send or does not read."""

import asyncio
import resource
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_SECONDS = 30  # To read the last answer and send a whole request.
SHUTDOWN_SECONDS = 20  # Kubernetes kills a process 30 s after SIGTERM.
MOST_CONNECTIONS = 4096


class Connection(H11Protocol):
    """Dropping one ends its request as a hang-up does, so the work for it is given up too."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()
        # Idle connections make way before they use up the file descriptors, and with them /health.
        if len(self.connections) > min(MOST_CONNECTIONS, _file_limit() // 2):
            idle = (other for other in self.connections if isinstance(other, Connection) and other._is_idle)
            min(idle, key=lambda other: other._since).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        if self in self.connections:
            self._start_clock()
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

    def _start_clock(self) -> None:
        self._since, self._timer = time.monotonic(), self.loop.call_later(CLIENT_SECONDS, self._time_out)

    def _time_out(self) -> None:
        if self._waits_for_client:
            self.transport.abort()
        else:
            self._start_clock()


def raise_file_limit() -> None:
    """The usual soft limit is 1,024, and the hard one far higher."""
    hard, wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2 * MOST_CONNECTIONS
    if _file_limit() < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )


def _file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2 * MOST_CONNECTIONS if soft == resource.RLIM_INFINITY else soft
