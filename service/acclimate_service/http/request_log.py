"""The outermost middleware: gives each request an id, and logs and counts how it ended."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate_service.http import paths
from acclimate_service.telemetry.logs import request_id
from acclimate_service.telemetry.metrics import Metrics

logger = logging.getLogger("acclimate.requests")

_FIT_FOR_AN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_POLLED = (paths.METRICS, *paths.PROBES)


def _name_route(scope: Scope) -> str:
    return str(getattr(scope.get("route"), "path_format", "other"))


class LogRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._metrics = metrics
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id.set(id_ := given if _FIT_FOR_AN_ID.fullmatch(given) else secrets.token_hex(8))
        started, status = time.perf_counter(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-ID"] = id_
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            seconds, route = time.perf_counter() - started, _name_route(scope)
            self._metrics.count_request(scope["method"], route, status, seconds)
            fields = {"method": scope["method"], "route": route, "status": status}
            fields |= {
                "milliseconds": round(1000 * seconds, 1),
                "owner": scope.get("owner") or None,
            }
            logger.log(logging.DEBUG if route in _POLLED else logging.INFO, "request", extra=fields)
