"""Who may reach the streams. Checked in middleware, before any of the body is read."""

import hmac
import ipaddress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from acclimate_service.replies import refuse

_PUBLIC_PATHS = ("/", "/health/live", "/health/ready", "/metrics", "/docs", "/openapi.json")
DOCS_ASSETS = "/docs-assets"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class CheckAccess:
    def __init__(self, app: ASGIApp, api_key: str | None, loopback_only: bool) -> None:
        self._app = app
        self._api_key = api_key
        self._loopback_only = loopback_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _check(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path in _PUBLIC_PATHS or path.startswith(f"{DOCS_ASSETS}/"):
            return None
        if self._api_key:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(token.encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                detail = "Send the API key as `Authorization: Bearer <key>`."
                return refuse(401, detail, {"WWW-Authenticate": "Bearer"})
        elif self._is_foreign(request):
            return refuse(403, "Requests from another site or host name need ACCLIMATE_API_KEY.")
        return None

    def _is_foreign(self, request: Request) -> bool:
        """Any web page can post to localhost, or point its own host name there."""
        origin = request.headers.get("origin")
        if origin and origin.partition("://")[2] != request.headers.get("host"):
            return True
        return self._loopback_only and not _is_loopback(request.url.hostname or "")
