"""An HTTP request and its reply, as plain values that can cross between processes."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Scope

_SCOPE = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


@dataclass
class Reply:
    status: int = 500
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    body: bytes = b""

    def to_response(self) -> Response:
        response = Response(self.body, self.status)
        response.raw_headers = self.headers
        return response


@dataclass(frozen=True)
class Call:
    scope: Mapping[str, Any]
    body: bytes

    @classmethod
    def copy(cls, scope: Scope, body: bytes) -> Self:
        return cls({name: scope[name] for name in _SCOPE}, body)

    async def put_to(self, app: ASGIApp) -> Reply:
        incoming, reply = asyncio.Queue[Message](), Reply()
        # Nothing follows the body. A client that leaves cancels the call instead.
        incoming.put_nowait({"type": "http.request", "body": self.body})
        pieces = []

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply.status, reply.headers = message["status"], list(message["headers"])
            pieces.append(message.get("body", b""))

        await app(dict(self.scope), incoming.get, send)
        reply.body = b"".join(pieces)
        return reply
