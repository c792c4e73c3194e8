"""LibreTranslate's requests and answers, and reading a request from JSON or a form."""

import asyncio
import json
import urllib.parse
from typing import Annotated, Any, Literal

import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import Request

from transformer_jax.data.tokenizers.arguments import as_texts

AUTO = "auto"
MOST_TEXTS = 1000
_SECONDS_FOR_A_BODY = 30
_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_Code = Annotated[str, pydantic.Field(max_length=40)]  # Parsed codes are cached, so they must be small.


class TranslateRequest(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(use_attribute_docstrings=True, extra="allow")

    q: str | list[str]
    """A text, or a list of them."""
    source: _Code = AUTO
    """A language code. `auto` does for a model that need not be told."""
    target: _Code
    """A language code."""
    format: Literal["text", "html"] = "text"
    alternatives: pydantic.NonNegativeInt = 0
    """At most so many more translations of each text, as far as the beam has them."""
    api_key: str | None = None
    split_sentences: bool | None = None
    """Translate sentence by sentence. Unset, as the server was started."""
    protect: bool | None = None
    """Keep placeholders, URLs and addresses. Unset, as the server was started."""

    @property
    def texts(self) -> list[str]:
        return as_texts([self.q] if isinstance(self.q, str) else self.q, "q")


class TranslateAnswer(pydantic.BaseModel):
    """Its fields are lists if `q` was one. `warnings` says where a translation may have lost something."""

    translatedText: str | list[str]
    alternatives: list[str] | list[list[str]] | None = None
    warnings: list[str] | None = None


class Language(pydantic.BaseModel):
    code: str
    name: str
    targets: list[str]


class Refusal(pydantic.BaseModel):
    error: str


REQUEST_BODY = {
    "required": True,
    "content": {kind: {"schema": TranslateRequest.model_json_schema()} for kind in ("application/json", _FORM)},
}


async def read_fields(request: Request, most_bytes: int) -> dict[str, Any]:
    kind = request.headers.get("content-type", _FORM).partition(";")[0].strip().lower()
    if kind not in ("application/json", _FORM, _MULTIPART):
        raise HTTPException(400, f"the content type must be application/json or a form, not {kind!r:.60}")
    body = await _read_body(request, most_bytes)

    async def replay() -> dict:
        return {"type": "http.request", "body": body}

    try:
        text, of_address = body.decode("utf-8-sig"), _form_fields(request.scope["query_string"].decode())
        if kind == "application/json":
            fields = json.loads(text)
        elif kind == _FORM:
            fields = _form_fields(text)
        else:
            fields = _by_name((await Request(request.scope, replay).form(max_files=0)).multi_items())
    except UnicodeDecodeError:
        raise HTTPException(400, "the request is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid {kind}: {error}") from None
    if not isinstance(fields, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return of_address | fields


def validated(fields: dict[str, Any]) -> TranslateRequest:
    try:
        return TranslateRequest.model_validate({name: value for name, value in fields.items() if value is not None})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0] if first["loc"] else "the request"
        is_not_text = name == "q" and first["type"] == "string_type"
        raise HTTPException(
            400, f"{name}: {'it must be a text or a list of texts' if is_not_text else first['msg']}"
        ) from None


async def _read_body(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise HTTPException(413, f"the body has more than {most_bytes:,} bytes")
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {_SECONDS_FOR_A_BODY} s") from None
    return bytes(body)


def _form_fields(text: str) -> dict[str, Any]:
    return _by_name(urllib.parse.parse_qsl(text, keep_blank_values=True, errors="strict"))


def _by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A form gives a list of texts by repeating `q`."""
    texts = [value for name, value in pairs if name == "q"]
    return dict(pairs) | ({"q": texts} if len(texts) > 1 else {})
