"""The routes."""

import dataclasses
import functools
import importlib.resources
import secrets
import time
import traceback
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import transformer_jax
from transformer_jax.errors import InputError
from transformer_jax.progress import log
from transformer_jax.serving import metrics as prometheus
from transformer_jax.serving import protocol
from transformer_jax.serving.models import ServedModel, TooLarge, languages_of, model_for
from transformer_jax.serving.protocol import Language, Refusal, TranslateAnswer
from transformer_jax.serving.workers import Workers

_BYTES_A_CHARACTER, _BYTES_BESIDE_TEXT = 12, 65_536  # An escaped emoji takes 12, in JSON and in a form.
_HUNG_UP = 499
_REFUSALS = {400: "A bad request", 403: "A wrong or missing API key", 413: "Too large", 429: "The queue is full"}


@dataclasses.dataclass(frozen=True)
class Settings:
    max_characters: int
    max_requests: int
    split_sentences: bool = True
    protect: bool = True
    api_key: str | None = None


def make_app(models: Sequence[ServedModel], settings: Settings) -> FastAPI:
    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(title="transformer-jax", version=transformer_jax.__version__, docs_url=None, redoc_url=None)
    workers, metrics, known = Workers(settings.max_requests), prometheus.Metrics(), languages_of(models)
    metrics.in_progress.set_function(lambda: workers.busy)
    page = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    defaults = {"split_sentences": settings.split_sentences, "protect": settings.protect}

    async def answer(request: Request) -> TranslateAnswer:
        fields = await protocol.read_fields(request, _BYTES_A_CHARACTER * settings.max_characters + _BYTES_BESIDE_TEXT)
        _check_key(settings.api_key, fields.get("api_key"), request)
        asked, start = protocol.validated(fields), time.perf_counter()
        if (size := sum(map(len, asked.texts))) > settings.max_characters:
            raise TooLarge(f"q has {size:,} characters, and the limit is {settings.max_characters:,}")
        if len(asked.texts) > protocol.MOST_TEXTS:
            raise TooLarge(f"q has {len(asked.texts):,} texts, and the limit is {protocol.MOST_TEXTS:,}")
        model = model_for(models, asked.source, asked.target)
        found, said = await workers.run(request, functools.partial(model.translate, asked, defaults))
        metrics.seconds.observe(time.perf_counter() - start)
        metrics.characters.inc(size)
        said += [f"{name!r:.40} has no effect: there is no such field" for name in asked.model_extra or ()]

        def as_asked(values: list) -> Any:
            return values[0] if isinstance(asked.q, str) else values

        return TranslateAnswer(
            translatedText=as_asked([texts[0] for texts in found]),
            alternatives=as_asked([texts[1:] for texts in found]) if asked.alternatives else None,
            warnings=said or None,
        )

    @app.post(
        "/translate",
        response_model=TranslateAnswer,
        responses={status: {"model": Refusal, "description": text} for status, text in _REFUSALS.items()},
        openapi_extra={"requestBody": protocol.REQUEST_BODY},
    )
    async def translate(request: Request) -> Response:
        try:
            response = JSONResponse((await answer(request)).model_dump(exclude_none=True))
        except Exception as error:
            response = _refusal(request, error)
        metrics.requests.labels(response.status_code).inc()
        return response

    @app.get("/languages")
    async def languages() -> list[Language]:
        return known

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.as_text(), media_type=prometheus.CONTENT_TYPE)

    @app.get("/", include_in_schema=False)
    async def try_a_text() -> HTMLResponse:
        return HTMLResponse(page)

    app.add_exception_handler(HTTPException, _refusal)
    return app


def _check_key(expected: str | None, in_body: Any, request: Request) -> None:
    given = str(in_body or request.headers.get("authorization", "").removeprefix("Bearer "))
    if expected and not secrets.compare_digest(*(key.encode(errors="surrogatepass") for key in (given, expected))):
        raise HTTPException(403, "the API key is wrong" if given else "an API key is needed, in the field api_key")


def _refusal(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 413 if isinstance(error, TooLarge) else 400)
    if isinstance(error, ClientDisconnect):
        return JSONResponse({"error": "the client hung up"}, _HUNG_UP)
    place = traceback.extract_tb(error.__traceback__)[-1]  # The message could quote the text.
    log.error("a request failed with %s in %s, line %s", type(error).__name__, place.filename, place.lineno)
    return JSONResponse({"error": f"the server failed: {type(error).__name__}"}, 500)
