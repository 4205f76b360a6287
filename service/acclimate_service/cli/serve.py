"""Starts the server: takes the port, loads the models, says how to try it."""

import ipaddress
import signal
import socket
from functools import partial
from typing import TYPE_CHECKING, cast

import click
import uvicorn

from acclimate import SettingError
from acclimate.options import EXTERNAL, hide_password
from acclimate_service.cli.banner import describe_model
from acclimate_service.http.access import Access, is_loopback
from acclimate_service.http.connections import Connection
from acclimate_service.settings import Settings
from acclimate_service.telemetry.logs import log_as_json

if TYPE_CHECKING:
    from acclimate_service.app import Service


def serve(settings: Settings) -> None:
    # Taken first, so that a port in use does not cost a download.
    with _bind(settings.host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        access = Access.decide(settings, loopback_only=is_loopback(address))
        log_as_json(settings.log_level)
        click.echo(f"Loading {hide_password(str(settings.model))} ...")
        from acclimate_service.app import assemble

        with assemble(settings, access) as service:
            server = uvicorn.Server(_configure(service, settings))
            # uvicorn raises a signal again once it has drained, before the streams are stored.
            for stop in (signal.SIGTERM, signal.SIGINT):
                signal.signal(stop, server.handle_exit)
            _listen(listener)
            click.echo(
                _write_banner(service, settings, _url(address, port), has_keys=bool(access.owners))
            )
            server.run([listener])


def _configure(service: Service, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        service.app,
        http=cast(type[Connection], partial(Connection, {}, settings.body_seconds)),
        timeout_keep_alive=settings.keep_alive_seconds,
        log_config=None,
        access_log=False,
    )


def _write_banner(service: Service, settings: Settings, url: str, *, has_keys: bool) -> str:
    manager = service.pipeline.manager
    store = service.pool.describe_store() if service.pool else "memory alone"
    shadow, info = manager.read_shadow(""), manager.describe_model()
    mode = "In shadow mode: the model's own answers are returned.\n" if shadow else ""
    if settings.shadow and not shadow:
        mode = "Live despite --shadow: it was switched with PUT /settings.\n"
    if service.pool and not settings.state:
        from acclimate_service.storage.copying import describe_labels_left_behind

        mode = describe_labels_left_behind(service.pool.store, manager.factory) + mode
    scores = " -F 'logits=[2.1, -0.3, ...]'" if info.model == EXTERNAL else ""
    key = ' -H "Authorization: Bearer $ACCLIMATE_API_KEY"' if has_keys else ""
    return (
        f"Serving {len(info.labels)} classes with {info.method} "
        f"and learner {info.learner}, on {info.device}:\n{describe_model(info)}"
        f"Streams are kept in {store}.\n{mode}"
        f"Ready at {url} (API docs at {url}/docs). Open it, or try:\n\n"
        f"  curl{key} -F images=@photo.jpg{scores} {url}/predict\n"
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
