"""`serve`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from transformer_jax.cli.options import ModelOptions, Precision, SourcePrefix
from transformer_jax.errors import InputError
from transformer_jax.progress import log

if TYPE_CHECKING:
    from transformer_jax.serving.models import ServedModel

API_KEY = "TRANSFORMER_JAX_API_KEY"
_LONGEST_SENTENCE = 256  # Each doubling adds shapes to compile.


def serve(
    models: Annotated[list[str], Argument(help="Runs, model folders, or Hugging Face names or folders.")],
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 5000,
    source_prefix: SourcePrefix = None,
    source_lang: Annotated[str | None, Option(help="What /languages lists for a model that has stored none.")] = None,
    target_lang: Annotated[str | None, Option(help="The same for its output.")] = None,
    precision: Precision = "auto",
    beam_size: Annotated[int | None, Option(help="Unset, the model's own.")] = None,
    batch_size: Annotated[
        int | None, Option(help="The most sentences in progress at once, for each model and device.")
    ] = None,
    max_source_tokens: Annotated[
        int | None, Option(help="Of a sentence. Unset, 256 if sentences are split, else the model's own limit.")
    ] = None,
    split_sentences: Annotated[bool, Option(help="Translate sentence by sentence. Not for a summariser.")] = True,
    protect: Annotated[bool, Option(help="Keep placeholders, URLs and addresses as they are.")] = True,
    max_characters: Annotated[int, Option(min=1, help="A larger request gets status 413.")] = 20_000,
    max_requests: Annotated[int, Option(min=1, help="With so many in progress, the next gets status 429.")] = 128,
) -> None:
    """Serve models over HTTP, with LibreTranslate's API.

    If TRANSFORMER_JAX_API_KEY is set, a translation needs that key.
    """
    try:
        from transformer_jax.serving import app, server
        from transformer_jax.serving.models import ServedModel
    except ModuleNotFoundError as error:
        raise InputError(
            f'serve needs {error.name}; install the extra with pip install "transformer-jax[serve]"'
        ) from error

    if (key := os.environ.get(API_KEY)) == "":
        raise InputError(f"{API_KEY} is empty; give it a key, or unset it to serve without one")
    if (source_lang is None) != (target_lang is None):
        raise InputError("give both --source-lang and --target-lang, or neither")
    with server.bind(host, port) as bound:
        served = []
        for name in models:
            translator = ModelOptions(source_prefix=source_prefix, precision=precision).load(name)
            limit = max_source_tokens
            if limit is None and split_sentences:
                limit = min(_LONGEST_SENTENCE, translator.options.source_limit(translator.max_len))
            options = {"beam_size": beam_size, "batch_size": batch_size, "max_source_tokens": limit}
            served.append(ServedModel(translator, options, (source_lang, target_lang)))
        _check_languages(models, served, is_labelled=source_lang is not None)
        for name, model in zip(models, served, strict=True):
            log.info("Compiling %s", name)
            model.translator.warm_up(alignments=True, **model.options)
        settings = app.Settings(max_characters, max_requests, split_sentences, protect, key)
        server.run(app.make_app(served, settings), bound)


def _check_languages(names: list[str], models: "list[ServedModel]", is_labelled: bool) -> None:
    stored = [(model.languages.sources, model.languages.targets) for model in models]
    if is_labelled and all(map(all, stored)):
        log.warning("--source-lang and --target-lang have no effect: every model has stored languages")
    for index, (name, model) in enumerate(zip(names, models, strict=True)):
        if any(model.languages == earlier.languages for earlier in models[:index]):
            log.warning("%s gets no request: an earlier model takes the same languages", name)
        elif not model.directions():
            log.info("%s takes any languages; /languages lists it if --source-lang and --target-lang name them", name)
