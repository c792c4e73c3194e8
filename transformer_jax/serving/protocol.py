"""LibreTranslate's requests and responses, and reading a request from JSON or a form."""

import json
import urllib.parse
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import Request

from transformer_jax.data.arguments import as_texts

Query = TypeVar("Query", bound="DetectRequest")

AUTO = "auto"
MAX_TEXTS = 1000
_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_Code = Annotated[str, pydantic.Field(max_length=40)]  # Parsed codes are cached, so they must be small.


class DetectRequest(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(use_attribute_docstrings=True, extra="allow")

    q: str | list[str]
    """A text, or a list of them."""
    api_key: str | None = None

    @property
    def texts(self) -> list[str]:
        return as_texts([self.q] if isinstance(self.q, str) else self.q, "q")

    @property
    def size(self) -> int:
        return len(self.q) if isinstance(self.q, str) else sum(map(len, self.q))


class TranslateRequest(DetectRequest):
    source: _Code = AUTO
    """A language code, or `auto` to detect each text's language."""
    target: _Code | None = None
    """A language code. Only a model without languages, such as a summarizer, needs none."""
    format: Literal["text", "html", "markdown", "subtitles"] = "text"
    alternatives: pydantic.NonNegativeInt = 0
    """The number of extra translations of each text. The beam size limits it."""
    split_sentences: bool | None = None
    """Translate sentence by sentence. Default: the model's setting."""
    protect: bool | None = None
    """Keep placeholders, URLs and addresses. Default: the model's setting."""
    truncate: bool | None = None
    """Truncate a text that is too long and cannot be split."""


class Detection(pydantic.BaseModel):
    """`confidence` runs from 0 to 100."""

    confidence: float
    language: str


class TranslateResponse(pydantic.BaseModel):
    """The fields are lists if `q` was a list. `warnings` names failed checks, and request fields that were ignored."""

    translatedText: str | list[str]
    alternatives: list[str] | list[list[str]] | None = None
    detectedLanguage: Detection | list[Detection] | None = None
    warnings: list[str] | None = None


class Language(pydantic.BaseModel):
    code: str
    name: str
    targets: list[str]


class ErrorResponse(pydantic.BaseModel):
    error: str


def openapi_body(schema: type[DetectRequest]) -> dict[str, Any]:
    """The OpenAPI description of a request body."""
    content = {name: {"schema": schema.model_json_schema()} for name in ("application/json", _FORM)}
    return {"requestBody": {"required": True, "content": content}}


async def read_fields(request: Request, max_bytes: int) -> dict[str, Any]:
    content_type = request.headers.get("content-type", _FORM).partition(";")[0].strip().lower()
    if content_type not in ("application/json", _FORM, _MULTIPART):
        raise HTTPException(400, f"the content type must be application/json or a form, not {content_type!r:.60}")
    body = await _read_body(request, max_bytes)
    try:
        text, url_fields = body.decode("utf-8-sig"), _form_fields(request.scope["query_string"].decode())
        if content_type == "application/json":
            fields = json.loads(text, object_pairs_hook=_without_conflicts)
        elif content_type == _FORM:
            fields = _form_fields(text)
        else:
            fields = await _multipart_fields(request, body)
    except UnicodeDecodeError:
        raise HTTPException(400, "the request is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid {content_type}: {error}") from None
    if not isinstance(fields, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return _without_conflicts([*url_fields.items(), *fields.items()])


def validated(schema: type[Query], fields: dict[str, Any]) -> Query:
    try:
        return schema.model_validate({name: value for name, value in fields.items() if value is not None})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0] if first["loc"] else "the request"
        is_not_text = name == "q" and first["type"] == "string_type"
        raise HTTPException(
            400, f"{name}: {'it must be a text or a list of texts' if is_not_text else first['msg']}"
        ) from None


async def _read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(413, f"the body has more than {max_bytes:,} bytes")
    return bytes(body)


async def _multipart_fields(request: Request, body: bytes) -> dict[str, Any]:
    async def replay() -> dict:
        return {"type": "http.request", "body": body}

    form = await Request(request.scope, replay).form(max_files=0, max_fields=2 * MAX_TEXTS)
    # The parser silently drops a last part that is cut off.
    if b"\r\n--%b--" % parse_options_header(request.headers["content-type"])[1][b"boundary"] not in body:
        raise ValueError("it ends before its closing boundary")
    return _by_name(form.multi_items())


def _form_fields(text: str) -> dict[str, Any]:
    return _by_name(urllib.parse.parse_qsl(text, keep_blank_values=True, errors="strict"))


def _by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A form gives a list of texts by repeating `q`."""
    texts = [value for name, value in pairs if name == "q"]
    if len(texts) < 2:
        return _without_conflicts(pairs)
    return _without_conflicts([pair for pair in pairs if pair[0] != "q"]) | {"q": texts}


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise HTTPException(400, f"{name!r:.40} is given twice, with different values")
    return fields
