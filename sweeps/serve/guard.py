"""Which requests the server answers at all."""

import base64
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """Refuses requests that another site has caused, and those without the password if there is one.

    A site can point a name of its own at loopback, so a server there answers only to loopback's own names. Elsewhere
    the certificate says which names are its own, and the browser checks that.
    """

    def __init__(self, app: ASGIApp, is_on_loopback: bool, password: str) -> None:
        self._app = app
        self._is_on_loopback = is_on_loopback
        self._password = password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        responder = self._refusal(Headers(scope=scope), scope["scheme"]) or self._app
        await responder(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers, scheme: str) -> Response | None:
        host = headers.get("host", "")
        if self._is_on_loopback and not is_loopback(_host_name(host)):
            return PlainTextResponse("This page answers only to a loopback address.", 403)
        if headers.get("origin", f"{scheme}://{host}") != f"{scheme}://{host}":
            return PlainTextResponse("This page takes no requests from another site.", 403)
        if self._password and not secrets.compare_digest(_given_password(headers), self._password.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="cbmsweep: any name will do", charset="UTF-8"'}
            return PlainTextResponse("This page needs its password.", 401, challenge)
        return None


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _given_password(headers: Headers) -> bytes:
    try:
        return base64.b64decode(headers.get("authorization", "").removeprefix("Basic ")).partition(b":")[2]
    except ValueError:
        return b""
