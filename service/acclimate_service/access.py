"""Who may reach the streams. Checked in middleware, before any of the body is read."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from acclimate import SettingError
from acclimate_service.errors import refuse

_PUBLIC_PATHS = ("/", "/health/live", "/health/ready", "/metrics", "/docs", "/openapi.json")
DOCS_ASSETS = "/docs-assets"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_owners(api_key: str | None, named_keys: str | None) -> dict[str, str]:
    """Each key, to its owner. The unnamed key has the streams that a server with no key has."""
    owners = {api_key.strip(): ""} if api_key and api_key.strip() else {}
    for number, entry in enumerate(re.findall(r"[^\s,]+", named_keys or ""), 1):
        owner, _, key = entry.partition(":")
        if not (key and re.fullmatch(r"[\w.-]{1,64}", owner)):
            raise SettingError(f"Entry {number} of ACCLIMATE_API_KEYS is not written as name:key.")
        if owners.setdefault(key, owner) != owner:
            raise SettingError(f"Entry {number} of ACCLIMATE_API_KEYS repeats another name's key.")
    return owners


class CheckAccess:
    def __init__(self, app: ASGIApp, owners: Mapping[str, str], loopback_only: bool) -> None:
        self._app = app
        self._owners = owners
        self._loopback_only = loopback_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _check(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path in _PUBLIC_PATHS or path.startswith(f"{DOCS_ASSETS}/"):
            return None
        request.scope["owner"] = ""
        if self._owners:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            sent = token.strip().encode("latin-1")
            found = [
                o for key, o in self._owners.items() if hmac.compare_digest(sent, key.encode())
            ]
            if scheme.lower() != "bearer" or not found:
                detail = "Send the API key as `Authorization: Bearer <key>`."
                return refuse(401, detail, {"WWW-Authenticate": "Bearer"})
            request.scope["owner"] = found[0]
        elif self._is_foreign(request):
            return refuse(403, "Requests from another site or host name need ACCLIMATE_API_KEY.")
        return None

    def _is_foreign(self, request: Request) -> bool:
        """Any web page can post to localhost, or point its own host name there."""
        origin = request.headers.get("origin")
        if origin and origin.partition("://")[2] != request.headers.get("host"):
            return True
        # A page's images and scripts are fetched with no Origin.
        if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return True
        return self._loopback_only and not is_loopback(request.url.hostname or "")
