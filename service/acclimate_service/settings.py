"""A server's settings, as the command line and the environment give them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from acclimate_service.limits import Limits

STREAM_SERIES = 20


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: int
    api_key: str | None
    api_keys: str | None
    allow_open: bool
    state: str | None
    stream_series: int
    log_level: str


@dataclass(frozen=True)
class Settings:
    server: ServerSettings
    limits: Limits
    adapter_options: Mapping[str, Any]

    @classmethod
    def sort(cls, given: Mapping[str, Any]) -> Self:
        rest = dict(given)
        return cls(take(ServerSettings, rest), take(Limits, rest), rest)


def take(kind: Any, given: dict[str, Any]) -> Any:
    """Builds a dataclass from the options of the same names, and removes them from `given`."""
    return kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind)})
