"""One JSON object a line on standard error. No line holds a key, a header or a body."""

import json
import logging
import re
import secrets
import time
from contextvars import ContextVar
from datetime import UTC, datetime

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate_service import paths

logger = logging.getLogger("acclimate.requests")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_FIELDS = ("method", "route", "status", "milliseconds", "owner", "stream")
_FIT_FOR_AN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_POLLED = (paths.METRICS, *paths.PROBES)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **{name: getattr(record, name, None) for name in _FIELDS},
            "error": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in ("acclimate", "acclimate_service"):
        logging.getLogger(package).setLevel(level.upper())
    # It quotes the bytes of a malformed body.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def name_route(scope: Scope) -> str:
    return str(getattr(scope.get("route"), "path_format", "other"))


class LogRequests:
    def __init__(self, app: ASGIApp) -> None:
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
            seconds, route = time.perf_counter() - started, name_route(scope)
            scope["app"].state.pipeline.metrics.count_request(
                scope["method"], route, status, seconds
            )
            fields = {"method": scope["method"], "route": route, "status": status}
            fields |= {
                "milliseconds": round(1000 * seconds, 1),
                "owner": scope.get("owner") or None,
            }
            logger.log(logging.DEBUG if route in _POLLED else logging.INFO, "request", extra=fields)
