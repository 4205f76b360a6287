"""Who may reach the streams. Checked in middleware, before any of the body is read."""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from acclimate import SettingError
from acclimate_service.http.paths import is_public
from acclimate_service.http.refusals import refuse
from acclimate_service.settings import Settings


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


def _read_credentials(request: Request) -> tuple[str, bytes]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme, token.strip().encode("latin-1")


@dataclass(frozen=True)
class Access:
    owners: Mapping[str, str]
    """Each API key, to the name of its streams' owner. With none, access is open."""
    loopback_only: bool

    @classmethod
    def decide(cls, settings: Settings, *, loopback_only: bool) -> Self:
        owners = read_owners(settings.api_key, settings.api_keys)
        if not (loopback_only or owners or settings.allow_open):
            raise SettingError(
                "Anyone who can reach the server could influence its answers: "
                "set ACCLIMATE_API_KEY, or else ACCLIMATE_ALLOW_OPEN=1."
            )
        return cls(owners, loopback_only)

    @property
    def names(self) -> set[str]:
        """Of the owners, who share the limits."""
        return set(self.owners.values()) or {""}

    def find_owner(self, request: Request) -> str | None:
        if not self.owners:
            return None if self._is_foreign(request) else ""
        scheme, sent = _read_credentials(request)
        found = [o for key, o in self.owners.items() if hmac.compare_digest(sent, key.encode())]
        return found[0] if found and scheme.lower() == "bearer" else None

    def _is_foreign(self, request: Request) -> bool:
        """Any web page can post to localhost, or point its own host name there."""
        origin = request.headers.get("origin")
        if origin and origin.partition("://")[2] != request.headers.get("host"):
            return True
        # A page's images and scripts are fetched with no Origin.
        if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return True
        return self.loopback_only and not is_loopback(request.url.hostname or "")


class CheckAccess:
    """Puts the caller's `owner` in the scope. Only a public path is reached with None."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> Response | None:
        request = Request(scope)
        scope["owner"] = self._access.find_owner(request)
        if scope["owner"] is not None or is_public(scope["path"]):
            return None
        if self._access.owners:
            _, sent = _read_credentials(request)
            detail = (
                f"The API key is {'wrong' if sent else 'missing'}: send it as "
                "`Authorization: Bearer <key>`, or give acclimate's clients ACCLIMATE_API_KEY."
            )
            return refuse(scope, 401, detail, {"WWW-Authenticate": "Bearer"})
        return refuse(scope, 403, "Requests from another site or host name need ACCLIMATE_API_KEY.")
