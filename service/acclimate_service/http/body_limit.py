"""Bounds a request's body: its size, its time to arrive, and the bytes of all requests together."""

import asyncio
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate.options import Quota
from acclimate_service import settings
from acclimate_service.http.json_bodies import check_nesting
from acclimate_service.http.paths import takes_images


class LimitBody:
    def __init__(self, app: ASGIApp, limits: settings.Settings, owners: Collection[str]) -> None:
        self._app = app
        self._limits = limits
        self._queued = Quota(limits.max_queued_mb << 20, owners)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        queued, owner = self._queued, scope["owner"]
        has_images = takes_images(scope["path"])
        most_mb = self._limits.max_body_mb if has_images else settings.MAX_CONTROL_BODY_MB
        announced = int(Headers(scope=scope).get("content-length", 0))
        started = asyncio.get_running_loop().time()
        received, reserved, is_whole, json_text = 0, 0, False, bytearray()

        def reserve(size: int) -> None:
            """Only bytes that have come take room, so that announcing a body keeps nobody out."""
            nonlocal reserved
            if max(size, announced) > most_mb << 20:
                raise HTTPException(413, f"The body is over the limit of {most_mb} MiB.")
            if has_images and size > reserved:
                is_alone = queued.used.total() == reserved
                if not (is_alone or queued.allows(owner, size - reserved)):
                    raise HTTPException(
                        429, f"{queued.describe('MiB of waiting requests', 2**20)}."
                    )
                queued.used[owner] += size - reserved
                reserved = size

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
            queued.used[owner] -= reserved

    async def _receive_in_time(self, receive: Receive, started: float, received: int) -> Message:
        seconds = self._limits.body_seconds
        earned = started + settings.SECONDS_FOR_EACH_MB * received / 2**20
        try:
            async with asyncio.timeout_at(seconds + min(earned, asyncio.get_running_loop().time())):
                return await receive()
        except TimeoutError:
            raise HTTPException(
                408,
                f"The body came too slowly: the limit is {seconds:g} s with no data, and in all "
                f"{settings.SECONDS_FOR_EACH_MB} s more for each MiB.",
                {"Connection": "close"},
            ) from None
