"""Bounds a request's body: its size, its time to arrive, and the bytes of all requests together."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate_service import limits
from acclimate_service.http.json_bodies import check_nesting
from acclimate_service.http.paths import takes_images
from acclimate_service.limits import Limits


class LimitBody:
    def __init__(self, app: ASGIApp, allowed: Limits) -> None:
        self._app = app
        self._limits = allowed
        self._queued = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_images = takes_images(scope["path"])
        most_mb = self._limits.max_body_mb if has_images else limits.MAX_CONTROL_BODY_MB
        announced = int(Headers(scope=scope).get("content-length", 0))
        started = asyncio.get_running_loop().time()
        received, reserved, is_whole, json_text = 0, 0, False, bytearray()

        def reserve(size: int) -> None:
            """Only bytes that have come take room, so that announcing a body keeps nobody out."""
            nonlocal reserved
            if max(size, announced) > most_mb << 20:
                raise HTTPException(413, f"The body is over the limit of {most_mb} MiB.")
            if has_images and size > reserved:
                self._check_room(self._queued - reserved, size)
                self._queued, reserved = self._queued - reserved + size, size

        async def receive_within_limits() -> Message:
            nonlocal received, is_whole
            if is_whole:
                return await receive()
            reserve(received)
            message = await self._receive_in_time(receive, started, received)
            chunk, is_whole = message.get("body", b""), not message.get("more_body")
            reserve(received := received + len(chunk))
            if not has_images:
                json_text.extend(chunk)
                if is_whole:
                    check_nesting(bytes(json_text))
            return message

        try:
            return await self._app(scope, receive_within_limits, send)
        finally:
            self._queued -= reserved

    def _check_room(self, others: int, size: int) -> None:
        if others and others + size > self._limits.max_queued_mb << 20:
            raise HTTPException(
                429,
                f"The limit of {self._limits.max_queued_mb} MiB of waiting requests is reached.",
            )

    async def _receive_in_time(self, receive: Receive, started: float, received: int) -> Message:
        seconds = self._limits.body_seconds
        earned = started + limits.SECONDS_FOR_EACH_MB * received / 2**20
        try:
            async with asyncio.timeout_at(seconds + min(earned, asyncio.get_running_loop().time())):
                return await receive()
        except TimeoutError:
            raise HTTPException(
                408,
                f"The body came too slowly: the limit is {seconds:g} s with no data, and in all "
                f"{limits.SECONDS_FOR_EACH_MB} s more for each MiB.",
                {"Connection": "close"},
            ) from None
