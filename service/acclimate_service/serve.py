"""Starts the server: takes the port, loads the models, says how to try it."""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping
from typing import Any

import click
import uvicorn

from acclimate import SettingError


def serve(
    adapter_options: Mapping[str, Any],
    *,
    host: str,
    port: int,
    api_key: str | None,
    allow_open: bool,
    max_queue: int,
) -> None:
    # Taken first, so that a port in use does not cost a download.
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        loopback_only = ipaddress.ip_address(address).is_loopback
        if not (loopback_only or api_key or allow_open):
            raise SettingError(
                f"Anyone who can reach {host} could influence the answers: "
                "set ACCLIMATE_API_KEY, or pass --allow-open."
            )
        click.echo(f"Loading {adapter_options['model']} ...", err=True)
        from acclimate import Adapter
        from acclimate_service.app import create_app
        from acclimate_service.pipeline import Pipeline

        pipeline = Pipeline(lambda: Adapter(**adapter_options), max_queue=max_queue)
        with contextlib.closing(pipeline):
            app = create_app(pipeline, api_key=api_key, loopback_only=loopback_only)
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
            _listen(listener)
            adapter, url = pipeline.adapter, _url(address, port)
            key = ' -H "Authorization: Bearer $ACCLIMATE_API_KEY"' if api_key else ""
            click.echo(
                f"Serving {len(adapter.labels)} classes with {adapter.method}, "
                f"on {adapter.encoder.device} in {adapter.encoder.precision}.\n"
                f"Ready at {url} (API docs at {url}/docs). Try:\n\n"
                f"  curl{key} -F images=@photo.jpg {url}/predict\n"
            )
            with contextlib.suppress(KeyboardInterrupt):
                server.run([listener])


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
