"""Keeps silent clients from holding the server's sockets, and lets idle ones stay for long."""

import asyncio
import os
import sys
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# The rest of the file descriptors are for the store, the models and a burst of new connections.
_SHARE_FOR_SOCKETS = 0.75


class Connection(HttpToolsProtocol):
    """uvicorn has no time limit on headers, and no way to make room for a new connection."""

    def __init__(self, waiting: dict[Connection, None], seconds: float, **arguments: Any) -> None:
        """`waiting` is shared: the connections that wait for their client, the quietest first."""
        super().__init__(**arguments)
        self._waiting, self._seconds = waiting, seconds
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._waiting and len(self.connections) > _count_allowed_sockets():
            next(iter(self._waiting))._drop()
        self._note_activity()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        self._note_activity()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        # After an early refusal, a client must be able to finish sending before it reads why.
        self._stop_timer()
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not (self._is_serving or self.transport.is_closing()):
            self._waiting[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._waiting.pop(self, None)
        super().connection_lost(exc)

    @property
    def _is_serving(self) -> bool:
        return bool(self.cycle) and not self.cycle.response_complete

    def _note_activity(self) -> None:
        self._waiting.pop(self, None)
        if not self._is_serving or self.cycle.more_body:
            self._waiting[self] = None
        if not (self._is_serving or self._timer):
            self._timer = self.loop.call_later(self._seconds, self._drop)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _drop(self) -> None:
        self._waiting.pop(self, None)
        self.transport.abort()


def _count_allowed_sockets() -> float:
    most = os.sysconf("SC_OPEN_MAX") if sys.platform != "win32" else -1
    return _SHARE_FOR_SOCKETS * most if most > 0 else float("inf")
