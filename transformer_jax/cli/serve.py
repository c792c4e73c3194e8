"""The `serve` command."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from transformer_jax.cli.flags import ModelOptions, Precision, SourcePrefix
from transformer_jax.errors import InputError
from transformer_jax.progress import log

API_KEY = "TRANSFORMER_JAX_API_KEY"


def serve(
    models: Annotated[list[str], Argument(help="Runs, model folders, or Hugging Face names or folders.")],
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 5000,
    allow_origin: Annotated[
        list[str] | None, Option(help="A site that may use the server, such as https://example.org. Repeatable.")
    ] = None,
    source_prefix: SourcePrefix = None,
    source_lang: Annotated[str | None, Option(help="The source language of a model that stores none.")] = None,
    target_lang: Annotated[str | None, Option(help="The target language of a model that stores none.")] = None,
    precision: Precision = "auto",
    beam_size: Annotated[int | None, Option(help="Default: the model's.")] = None,
    batch_size: Annotated[int | None, Option(help="Sentences decoded at once, per model and device.")] = None,
    max_source_tokens: Annotated[
        int | None, Option(help="The maximum number of tokens per source. Default: the model's.")
    ] = None,
    split_sentences: Annotated[
        bool | None, Option(help="Translate sentence by sentence. Default: the model's setting.")
    ] = None,
    protect: Annotated[
        bool | None, Option(help="Keep placeholders, URLs and addresses. Default: the model's setting.")
    ] = None,
    max_characters: Annotated[int, Option(min=1, help="A larger request gets status 413.")] = 20_000,
    max_requests: Annotated[
        int, Option(min=1, help="With this many requests of similar size in progress, the next gets status 429.")
    ] = 128,
) -> None:
    """Serve models over HTTP, with LibreTranslate's API.

    If TRANSFORMER_JAX_API_KEY is set, /translate and /detect need that key.
    """
    if (key := os.environ.get(API_KEY)) == "":
        raise InputError(f"{API_KEY} is empty; give it a key, or unset it to serve without one")
    with _explain_missing_extra():
        from transformer_jax.serving.server import listening

    with listening(host, port, allow_origin or ()) as server:
        log.info("Starting on %s", server.url)
        with _explain_missing_extra():  # These import JAX, which takes seconds.
            from transformer_jax.serving.api import Settings, make_app
            from transformer_jax.serving.router import Router, ServedModel, check_labels
            from transformer_jax.serving.workers import warnings_to_clients

        search: dict = {"beam_size": beam_size, "batch_size": batch_size, "max_source_tokens": max_source_tokens}
        options = search | {"split_sentences": split_sentences, "protect": protect}
        load = ModelOptions(source_prefix=source_prefix, precision=precision).load
        router = Router([ServedModel(name, load(name), options, (source_lang, target_lang)) for name in models])
        check_labels(router.models, source_lang, target_lang)
        for model in router.models:
            model.translator.warm_up(background=True, **search)
        with warnings_to_clients():
            server.run(make_app(router, Settings(max_characters, max_requests, key)))


@contextlib.contextmanager
def _explain_missing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f'serve needs {error.name}; install the extra with pip install "transformer-jax[serve]"'
        ) from error
