"""The socket and the signals."""

import signal
import socket

import uvicorn
from fastapi import FastAPI

from transformer_jax.errors import InputError
from transformer_jax.progress import log
from transformer_jax.serving.workers import warnings_to_clients


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a port that is taken shows before the models load, and no client waits for them."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.bind(address)
    except OSError as error:
        raise InputError(f"cannot serve on {host}, port {port}: {error.strerror}; set --host or --port") from error
    return bound


def run(app: FastAPI, bound: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C. What was accepted by then is finished."""
    # An access log would show a text that a client has put in the address.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again when it has stopped.
        signal.signal(number, server.handle_exit)
    bound.listen()
    host, port = bound.getsockname()[:2]
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    with warnings_to_clients():
        server.run([bound])
