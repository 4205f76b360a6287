"""Starts the server: takes the port, loads the models, says how to try it."""

import contextlib
import gc
import ipaddress
import signal
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
import uvicorn

from acclimate import SettingError
from acclimate_service.access import is_loopback, read_owners
from acclimate_service.limits import Limits
from acclimate_service.logs import log_as_json

if TYPE_CHECKING:
    from acclimate import Adapter


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: int
    api_key: str | None
    api_keys: str | None
    allow_open: bool
    state: str | None
    log_level: str


def serve(settings: ServerSettings, limits: Limits, adapter_options: Mapping[str, Any]) -> None:
    owners = read_owners(settings.api_key, settings.api_keys)
    with contextlib.ExitStack() as stack:
        # Taken first, so that a port in use does not cost a download.
        listener = stack.enter_context(_bind(settings.host, settings.port))
        address, port = listener.getsockname()[:2]
        if not (is_loopback(address) or owners or settings.allow_open):
            raise SettingError(
                f"Anyone who can reach {settings.host} could influence the answers: "
                "set ACCLIMATE_API_KEY, or pass --allow-open."
            )
        log_as_json(settings.log_level)
        click.echo(f"Loading {adapter_options['model']} ...")
        from acclimate import Adapter
        from acclimate_service.app import create_app
        from acclimate_service.pipeline import Pipeline
        from acclimate_service.state import keep_streams

        adapter = Adapter(**adapter_options)
        keeper = stack.enter_context(keep_streams(adapter, settings.state))
        pipeline = Pipeline(adapter, max_queue=limits.max_queue)
        stack.callback(pipeline.close)
        if keeper:
            pipeline.metrics.watch_store(keeper)
        app = create_app(pipeline, owners=owners, loopback_only=is_loopback(address), limits=limits)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        # uvicorn raises a signal again once it has drained, and the streams are yet to be stored.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        # What is loaded stays, and a collection that walked it would stall every request.
        gc.freeze()
        _listen(listener)
        store = keeper.store if keeper else "memory alone"
        click.echo(_write_banner(adapter, _url(address, port), store, has_keys=bool(owners)))
        server.run([listener])


def _write_banner(adapter: "Adapter", url: str, store: object, *, has_keys: bool) -> str:
    encoder = adapter.encoder
    pairs = zip(encoder.models, encoder.engines, strict=True)
    engines = "".join(f"  {model.name} in {engine}\n" for model, engine in pairs)
    key = ' -H "Authorization: Bearer $ACCLIMATE_API_KEY"' if has_keys else ""
    return (
        f"Serving {len(adapter.labels)} classes with {adapter.method} "
        f"and learner {adapter.learning.learner}, on {encoder.device}:\n{engines}"
        f"Streams are kept in {store}.\n"
        f"Ready at {url} (API docs at {url}/docs). Try:\n\n"
        f"  curl{key} -F images=@photo.jpg {url}/predict\n"
    )


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Accepted connections inherit it. Without it, small replies can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _listen(listener: socket.socket) -> None:
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:  # Another server took the port while the models loaded.
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: OSError) -> SettingError:
    return SettingError(
        f"Cannot listen on {host}:{port} ({error.strerror}): choose another --host or --port."
    )


def _url(address: str, port: int) -> str:
    if ipaddress.ip_address(address).is_unspecified:
        address = "localhost"
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
