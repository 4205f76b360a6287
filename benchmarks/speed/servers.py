"""Starts each server, and says how to post images to it."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import httpx
import msgspec

from benchmarks.harness import as_form, find_free_port, serving, wait_until

type Post = Callable[[str, Sequence[bytes]], httpx.Request]

# What a peer's user can get from settings alone: no page faults, and weights folded in.
_TUNING = {
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
    "TORCHINDUCTOR_FREEZING": "1",
}


@dataclass(frozen=True)
class Running:
    pid: int
    post: Post


def post_to_acclimate(url: object, stream: str, files: Sequence[bytes]) -> httpx.Request:
    form = as_form(files)
    return httpx.Request("POST", f"{url}/predict", params={"stream": stream}, files=form)


@contextlib.contextmanager
def run_acclimate(models: Mapping[str, str], state: str) -> Iterator[Running]:
    flags = ["--model", models["model"], "--generic", models["generic"], "--state", state]
    with open(os.devnull, "w") as log, serving(*flags, log=log) as server:  # noqa: PTH123
        yield Running(server.process.pid, partial(post_to_acclimate, server.base_url))


@contextlib.contextmanager
def run_peer(models: Mapping[str, str], framework: str, variant: str) -> Iterator[Running]:
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    environment = {**os.environ, **{f"PEER_{role.upper()}": name for role, name in models.items()}}
    environment["PYTHONWARNINGS"] = "ignore"
    environment |= {"PEER_VARIANT": variant, **(_TUNING if variant in ("bf16", "compiled") else {})}

    def post(stream: str, files: Sequence[bytes]) -> httpx.Request:
        if framework == "mosec":
            packed = msgspec.msgpack.encode({"stream": stream, "images": files})
            return httpx.Request("POST", f"{url}/inference", content=packed)
        body = json.dumps(
            {"stream": stream, "images": [base64.b64encode(f).decode() for f in files]}
        )
        headers = {"content-type": "application/json"}
        return httpx.Request("POST", f"{url}/predict", content=body, headers=headers)

    def is_up() -> bool:
        if process.poll() is not None:
            raise ChildProcessError(f"{framework} exited with {process.returncode}")
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url + ("/" if framework == "mosec" else "/health")).is_success
        return False

    flags = [str(port)]
    if framework == "mosec":
        flags = ["--port", str(port), "--address", "127.0.0.1", "--timeout", "900000"]
        flags += ["--max-request-size", str(2**30), "--log-level", "warning"]
    line = [sys.executable, "-m", f"benchmarks.speed.{framework}_peer", *flags]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(line, env=environment, stdout=quiet, start_new_session=True) as process:
        try:
            wait_until(is_up, 300)
            yield Running(process.pid, post)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
