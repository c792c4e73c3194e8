"""The routes."""

import dataclasses
import functools
import importlib.resources
import secrets
import time
import traceback
from collections.abc import Callable
from typing import Any

import jax
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import transformer_jax
from transformer_jax.errors import InputError
from transformer_jax.inference.requests import TooLong
from transformer_jax.progress import log
from transformer_jax.serving import metrics as prometheus
from transformer_jax.serving import protocol
from transformer_jax.serving.protocol import Asked, Detection, DetectRequest, Language, Refusal, TranslateAnswer
from transformer_jax.serving.routing import Router
from transformer_jax.serving.workers import Workers

_BYTES_A_CHARACTER, _BYTES_BESIDE_TEXT = 12, 65_536  # An escaped emoji takes 12, in JSON and in a form.
_LONG_AT_ONCE = {"cpu": 2}  # Requests, for each model and device.
_LONG_AT_ONCE_ON_ACCELERATOR = 8
_MOST_WARNINGS, _LONGEST_MESSAGE = 10, 300
_HUNG_UP = 499
_REFUSALS: dict[int | str, Any] = {
    status: {"model": Refusal, "description": text}
    for status, text in {400: "A bad request", 403: "Not allowed", 413: "Too large", 429: "The queue is full"}.items()
}


@dataclasses.dataclass(frozen=True)
class Settings:
    max_characters: int
    max_requests: int
    api_key: str | None = None


def make_app(router: Router, settings: Settings) -> FastAPI:
    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(
        title="transformer-jax",
        description="transformer-jax's server, which is compatible with LibreTranslate's API.",
        version=transformer_jax.__version__,
        docs_url=None,
        redoc_url=None,
    )
    devices = sum(model.translator.device_count for model in router.models)
    long_at_once = devices * _LONG_AT_ONCE.get(jax.default_backend(), _LONG_AT_ONCE_ON_ACCELERATOR)
    workers, metrics = Workers(settings.max_requests, long_at_once), prometheus.Metrics()
    metrics.in_progress.set_function(lambda: workers.busy)
    page = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    def get(path: str, **options: Any) -> Callable:
        return lambda route: app.head(path, include_in_schema=False)(app.get(path, **options)(route))

    async def answer(request: Request) -> TranslateAnswer:
        asked, start = await _read(request, protocol.TranslateRequest, settings), time.perf_counter()
        (found, detected), said = await workers.run(request, asked.size, functools.partial(router.translate, asked))
        metrics.seconds.observe(time.perf_counter() - start)
        metrics.characters.inc(asked.size)
        said += [f"{name!r:.40} has no effect: there is no such field" for name in asked.model_extra or ()]

        def as_asked(values: list) -> Any:
            return values[0] if isinstance(asked.q, str) else values

        return TranslateAnswer(
            translatedText=as_asked([texts[0] for texts in found]),
            alternatives=as_asked([texts[1:] for texts in found]) if asked.alternatives else None,
            detectedLanguage=as_asked(detected) if detected else None,
            warnings=_bounded(said) or None,
        )

    @app.post(
        "/translate",
        response_model=TranslateAnswer,
        responses=_REFUSALS,
        openapi_extra=protocol.described(protocol.TranslateRequest),
    )
    async def translate(request: Request) -> Response:
        try:
            response = JSONResponse((await answer(request)).model_dump(exclude_none=True))
        except Exception as error:
            response = _refusal(request, error)
        metrics.requests.labels(response.status_code).inc()
        return response

    @app.post(
        "/detect", response_model=list[Detection], responses=_REFUSALS, openapi_extra=protocol.described(DetectRequest)
    )
    async def detect(request: Request) -> Response:
        try:
            asked = await _read(request, DetectRequest, settings)
            texts = asked.texts
            found, _ = await workers.run(request, asked.size, lambda _: router.detect(texts))
            return JSONResponse([found.model_dump()])
        except Exception as error:
            return _refusal(request, error)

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
        # Clients such as Dialect recognise the API by this title.
        return app.openapi() | {"info": app.openapi()["info"] | {"title": "LibreTranslate"}}

    @get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.as_text(), media_type=prometheus.CONTENT_TYPE)

    @get("/", include_in_schema=False)
    async def try_a_text() -> HTMLResponse:
        return HTMLResponse(page)

    app.add_exception_handler(HTTPException, _refusal)
    return app


async def _read(request: Request, kind: type[Asked], settings: Settings) -> Asked:
    fields = await protocol.read_fields(request, _BYTES_A_CHARACTER * settings.max_characters + _BYTES_BESIDE_TEXT)
    _check_key(settings.api_key, fields.get("api_key"), request)
    asked = protocol.validated(kind, fields)
    if (count := len(asked.texts)) > protocol.MOST_TEXTS:
        raise HTTPException(413, f"q has {count:,} texts, and the limit is {protocol.MOST_TEXTS:,}")
    if asked.size > settings.max_characters:
        raise HTTPException(413, f"q has {asked.size:,} characters, and the limit is {settings.max_characters:,}")
    return asked


def _check_key(expected: str | None, in_body: Any, request: Request) -> None:
    if not expected:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    in_header = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""  # The bytes as they were sent.
    given = str(in_body).encode(errors="surrogatepass") if in_body else in_header
    if not secrets.compare_digest(given, expected.encode(errors="surrogateescape")):
        # Clients match the first message word for word.
        raise HTTPException(403, "Invalid API key" if given else "an API key is needed, in the field api_key")


def _bounded(messages: list[str]) -> list[str]:
    rest = len(messages) - _MOST_WARNINGS
    return [message[:_LONGEST_MESSAGE] for message in messages[:_MOST_WARNINGS]] + [f"and {rest:,} more"] * (rest > 0)


def _refusal(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 413 if isinstance(error, TooLong) else 400)
    if isinstance(error, ClientDisconnect):
        return JSONResponse({"error": "the client hung up"}, _HUNG_UP)
    place = traceback.extract_tb(error.__traceback__)[-1]  # The message could quote the text.
    log.error("a request failed with %s in %s, line %s", type(error).__name__, place.filename, place.lineno)
    return JSONResponse({"error": f"the server failed: {type(error).__name__}"}, 500)
