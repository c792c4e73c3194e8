"""The HTTP endpoints, with their limits, API key and Prometheus metrics."""

import dataclasses
import functools
import importlib.resources
import secrets
import time
import traceback
from collections.abc import Callable
from typing import Any

import jax
import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import transformer_jax
from transformer_jax.errors import InputError
from transformer_jax.inference.sentence_search import TooLong
from transformer_jax.progress import log
from transformer_jax.serving import protocol
from transformer_jax.serving.protocol import Detection, DetectRequest, ErrorResponse, Language, Query, TranslateResponse
from transformer_jax.serving.router import Router
from transformer_jax.serving.workers import Workers

_BYTES_PER_CHARACTER, _BYTES_BESIDE_TEXT = 12, 65_536  # An escaped emoji takes 12, in JSON and in a form.
_LONG_REQUESTS_ON_CPU, _LONG_REQUESTS_ON_ACCELERATOR = 2, 8  # Running at once, per model and device.
_MAX_WARNINGS, _MAX_WARNING_LENGTH = 10, 300
_CLIENT_CLOSED_REQUEST = 499
_ERROR_RESPONSES: dict[int | str, Any] = {
    status: {"model": ErrorResponse, "description": text}
    for status, text in {400: "A bad request", 403: "Not allowed", 413: "Too large", 429: "The queue is full"}.items()
}


@dataclasses.dataclass(frozen=True)
class Settings:
    max_characters: int
    max_requests: int
    api_key: str | None = None


class _Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "translate_requests", "By HTTP status; 499 is a client that hung up.", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "translate_seconds", "From accepting a request to answering it.", registry=registry
        )
        self.characters = prometheus.Counter("translate_characters", "Source characters translated.", registry=registry)
        self.in_progress = prometheus.Gauge(
            "translate_requests_in_progress", "Requests in progress.", registry=registry
        )

    def as_text(self) -> bytes:
        return prometheus.generate_latest(self._registry)


def make_app(router: Router, settings: Settings) -> FastAPI:
    # FastAPI's documentation pages would load scripts from another host.
    app = FastAPI(
        title="transformer-jax",
        description="transformer-jax's server, which is compatible with LibreTranslate's API.",
        version=transformer_jax.__version__,
        docs_url=None,
        redoc_url=None,
    )
    devices = sum(model.translator.device_count for model in router.models)
    long_requests = _LONG_REQUESTS_ON_CPU if jax.default_backend() == "cpu" else _LONG_REQUESTS_ON_ACCELERATOR
    workers, metrics = Workers(settings.max_requests, devices * long_requests), _Metrics()
    metrics.in_progress.set_function(lambda: workers.busy)
    page = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    def get(path: str, **options: Any) -> Callable:
        return lambda route: app.head(path, include_in_schema=False)(app.get(path, **options)(route))

    async def run_translation(request: Request) -> TranslateResponse:
        query, start = await _read(request, protocol.TranslateRequest, settings), time.perf_counter()
        (results, detected), messages = await workers.run(
            request, query.size, functools.partial(router.translate, query)
        )
        metrics.seconds.observe(time.perf_counter() - start)
        metrics.characters.inc(query.size)
        messages += [f"{name!r:.40} has no effect: there is no such field" for name in query.model_extra or ()]

        def like_q(values: list) -> Any:
            return values[0] if isinstance(query.q, str) else values

        return TranslateResponse(
            translatedText=like_q([texts[0] for texts in results]),
            alternatives=like_q([texts[1:] for texts in results]) if query.alternatives else None,
            detectedLanguage=like_q(detected) if detected else None,
            warnings=_limit_warnings(messages) or None,
        )

    @app.post(
        "/translate",
        response_model=TranslateResponse,
        responses=_ERROR_RESPONSES,
        openapi_extra=protocol.openapi_body(protocol.TranslateRequest),
    )
    async def translate(request: Request) -> Response:
        try:
            response = JSONResponse((await run_translation(request)).model_dump(exclude_none=True))
        except Exception as error:
            response = _error_response(request, error)
        metrics.requests.labels(response.status_code).inc()
        return response

    @app.post(
        "/detect",
        response_model=list[Detection],
        responses=_ERROR_RESPONSES,
        openapi_extra=protocol.openapi_body(DetectRequest),
    )
    async def detect(request: Request) -> Response:
        try:
            query = await _read(request, DetectRequest, settings)
            texts = query.texts
            detection, _ = await workers.run(request, query.size, lambda _: router.detect(texts))
            return JSONResponse([detection.model_dump()])
        except Exception as error:
            return _error_response(request, error)

    @get("/languages")
    async def languages() -> list[Language]:
        return router.languages

    @get("/frontend/settings")
    async def frontend_settings() -> dict[str, Any]:
        names = {language.code: {"code": language.code, "name": language.name} for language in router.languages}
        first = router.directions[0] if router.directions else (protocol.AUTO, protocol.AUTO)
        source, target = (names.get(code, {"code": code, "name": "Any"}) for code in first)
        return {
            "charLimit": settings.max_characters,
            "apiKeys": bool(settings.api_key),
            "keyRequired": bool(settings.api_key),
            "language": {"source": source, "target": target},
            "frontendTimeout": 500,  # Milliseconds from the last key press to a client's request.
            "suggestions": False,
            "filesTranslation": False,
            "supportedFilesFormat": [],
        }

    @get("/spec", include_in_schema=False)
    async def spec() -> dict[str, Any]:
        # Clients such as Dialect recognize the API by this title.
        return app.openapi() | {"info": app.openapi()["info"] | {"title": "LibreTranslate"}}

    @get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.as_text(), media_type=prometheus.CONTENT_TYPE_LATEST)

    @get("/", include_in_schema=False)
    async def web_page() -> HTMLResponse:
        return HTMLResponse(page)

    app.add_exception_handler(HTTPException, _error_response)
    return app


async def _read(request: Request, schema: type[Query], settings: Settings) -> Query:
    fields = await protocol.read_fields(request, _BYTES_PER_CHARACTER * settings.max_characters + _BYTES_BESIDE_TEXT)
    _check_key(settings.api_key, fields.get("api_key"), request)
    query = protocol.validated(schema, fields)
    if (count := len(query.texts)) > protocol.MAX_TEXTS:
        raise HTTPException(413, f"q has {count:,} texts, and the limit is {protocol.MAX_TEXTS:,}")
    if query.size > settings.max_characters:
        raise HTTPException(413, f"q has {query.size:,} characters, and the limit is {settings.max_characters:,}")
    return query


def _check_key(expected: str | None, in_body: Any, request: Request) -> None:
    if not expected:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    in_header = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""  # The bytes as they were sent.
    given = str(in_body).encode(errors="surrogatepass") if in_body else in_header
    if not secrets.compare_digest(given, expected.encode(errors="surrogateescape")):
        # Clients match the first message word for word.
        raise HTTPException(403, "Invalid API key" if given else "an API key is needed, in the field api_key")


def _limit_warnings(messages: list[str]) -> list[str]:
    rest = len(messages) - _MAX_WARNINGS
    return [message[:_MAX_WARNING_LENGTH] for message in messages[:_MAX_WARNINGS]] + [f"and {rest:,} more"] * (rest > 0)


def _error_response(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 413 if isinstance(error, TooLong) else 400)
    if isinstance(error, ClientDisconnect):
        return JSONResponse({"error": "the client hung up"}, _CLIENT_CLOSED_REQUEST)
    frame = traceback.extract_tb(error.__traceback__)[-1]  # The error's message could quote the user's text.
    log.error("a request failed with %s in %s, line %s", type(error).__name__, frame.filename, frame.lineno)
    return JSONResponse({"error": f"the server failed: {type(error).__name__}"}, 500)
