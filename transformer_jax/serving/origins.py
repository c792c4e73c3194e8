"""Which web pages may use the server. Any page that its user visits can make the browser send it requests."""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from transformer_jax.errors import InputError

_ANY = "*"


def with_origin_checks(app: ASGIApp, origins: Sequence[str], loopback_name: str | None) -> ASGIApp:
    """Refuses pages of other origins than the server's own and `origins`, which get CORS headers.

    A server on a loopback address, given as `loopback_name`, also refuses a foreign Host. That is what a page sends
    whose owner has pointed its DNS name at 127.0.0.1. Elsewhere, the server cannot know the names that it goes by.
    """
    allowed = [_as_browsers_send(origin) for origin in origins]
    names = {loopback_name and loopback_name.lower(), *(_name(origin.partition("://")[2]) for origin in allowed)}
    with_cors = CORSMiddleware(app, allowed, allow_methods=["GET", "HEAD", "POST"], allow_headers=["*"])
    if _ANY in allowed:
        return with_cors

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if loopback_name and _name(host) not in names and not _needs_no_dns(_name(host)):
            await _refusal(f"the host {host!r:.80}")(scope, receive, send)
        elif origin and origin not in allowed and origin.partition("://")[2] != host:
            await _refusal(f"the origin {origin!r:.80}")(scope, receive, send)
        else:
            await (with_cors if allowed else app)(scope, receive, send)

    return checked


def _as_browsers_send(origin: str) -> str:
    plain = origin.lower().removesuffix("/")
    if plain != _ANY and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*\s]+", plain):
        raise InputError(f"--allow-origin takes a scheme and a host, as in https://example.org, or *; not {origin!r}")
    return plain.removesuffix({"http": ":80", "https": ":443"}.get(plain.partition(":")[0], ""))


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")


def _needs_no_dns(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return True


def _refusal(what: str) -> JSONResponse:
    return JSONResponse({"error": f"{what} is not allowed; start the server with --allow-origin for it"}, 403)
