"""Bounds a request's body. Starlette's own limiter does not say what the limit is."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate_service.limits import MAX_BODY_BYTES


class LimitBody:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        announced, received = int(Headers(scope=scope).get("content-length", 0)), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            _check_size(announced)
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        return await self._app(scope, receive_within_limit, send)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
