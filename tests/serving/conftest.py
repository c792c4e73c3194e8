import contextlib

import httpx
import pytest

from transformer_jax.serving.api import Settings, make_app
from transformer_jax.serving.router import Router, ServedModel
from transformer_jax.serving.server import listening


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def serve(translator):
    """Starts a real server on this machine, and returns a client that has it as `server`."""

    def started(*models, origins=(), **settings):
        router = Router(models or [ServedModel("toy", translator, labels=("en", "de"))])
        server = stack.enter_context(listening("127.0.0.1", 0, origins))
        server.app = make_app(router, Settings(**{"max_characters": 2000, "max_requests": 8} | settings))
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=120))
        client.server = server
        return client

    with contextlib.ExitStack() as stack:
        yield started
