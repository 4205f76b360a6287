"""Clients of a running server. Neither loads torch."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Self, Unpack

import httpx

from acclimate.client.calls import Calls, ClientOptions
from acclimate.client.exchange import Flow, Outcome, advance

# Idle connections are dropped before any server or proxy would, so that none closes under a
# request. Their number is the caller's business.
_POOL = httpx.Limits(max_connections=None, keepalive_expiry=2)


def _blocking[**P, T](
    call: Callable[Concatenate[Calls, P], Flow[T]],
) -> Callable[Concatenate[Client, P], T]:
    @wraps(call)
    def method(client: Client, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        flow = call(client._calls, *arguments, **keywords)
        outcome: Outcome | None = None
        while not isinstance(step := advance(flow, outcome), StopIteration):
            if isinstance(step, float):
                time.sleep(step)
                continue
            try:
                outcome = client._http.send(step)
            except httpx.HTTPError as error:
                outcome = error
        result: T = step.value
        return result

    return method


def _awaited[**P, T](
    call: Callable[Concatenate[Calls, P], Flow[T]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(client: AsyncClient, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        flow = call(client._calls, *arguments, **keywords)
        outcome: Outcome | None = None
        # In a thread, since a step may read files and encode pictures.
        while not isinstance(
            step := await asyncio.to_thread(advance, flow, outcome), StopIteration
        ):
            if isinstance(step, float):
                await asyncio.sleep(step)
                continue
            try:
                outcome = await client._http.send(step)
            except httpx.HTTPError as error:
                outcome = error
        result: T = step.value
        return result

    return method


class Client:
    """Talks to the server at `url`. Threads may share one."""

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._calls = Calls(url, **options)
        self._http = httpx.Client(limits=_POOL, timeout=self._calls.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    predict = _blocking(Calls.predict)
    feedback = _blocking(Calls.feedback)
    labels = _blocking(Calls.labels)
    erase = _blocking(Calls.erase)
    suggest = _blocking(Calls.suggest)
    streams = _blocking(Calls.streams)
    describe = _blocking(Calls.describe)
    history = _blocking(Calls.history)
    configure = _blocking(Calls.configure)
    forget = _blocking(Calls.forget)
    set_shadow = _blocking(Calls.set_shadow)
    model = _blocking(Calls.model)


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._calls = Calls(url, **options)
        self._http = httpx.AsyncClient(limits=_POOL, timeout=self._calls.timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    predict = _awaited(Calls.predict)
    feedback = _awaited(Calls.feedback)
    labels = _awaited(Calls.labels)
    erase = _awaited(Calls.erase)
    suggest = _awaited(Calls.suggest)
    streams = _awaited(Calls.streams)
    describe = _awaited(Calls.describe)
    history = _awaited(Calls.history)
    configure = _awaited(Calls.configure)
    forget = _awaited(Calls.forget)
    set_shadow = _awaited(Calls.set_shadow)
    model = _awaited(Calls.model)
