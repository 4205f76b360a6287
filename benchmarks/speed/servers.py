"""Starts each server, and says how to post images to it."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import msgspec

from benchmarks.harness import Server, as_form, find_free_port, serving, wait_until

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
    read_classes: Callable[[Any], list[int]]
    """From a reply's JSON."""


def reach_acclimate(server: Server) -> Running:
    def post(stream: str, files: Sequence[bytes]) -> httpx.Request:
        url = f"{server.base_url}/predict"
        return httpx.Request("POST", url, params={"stream": stream}, files=as_form(files))

    return Running(
        server.process.pid, post, lambda reply: [p["class_index"] for p in reply["predictions"]]
    )


@contextlib.contextmanager
def run_acclimate(models: Mapping[str, str], *flags: str) -> Iterator[Running]:
    flags += ("--model", models["model"], "--generic", models["generic"])
    with (
        tempfile.TemporaryDirectory() as state,
        Path(os.devnull).open("w") as log,
        serving(*flags, "--state", state, log=log) as server,
    ):
        yield reach_acclimate(server)


@contextlib.contextmanager
def run_peer(
    models: Mapping[str, str], name: str, samples: Sequence[bytes], cache: Path
) -> Iterator[Running]:
    """`name` is a framework and a variant. int8 is calibrated on the `samples`."""
    port, (framework, variant) = find_free_port(), name.lower().split(", ")
    url = f"http://127.0.0.1:{port}"
    (folder := cache / "peers" / Path(models["model"]).name).mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(samples):
        (folder / f"{number}.jpg").write_bytes(file)
    environment = {**os.environ, **{f"PEER_{role.upper()}": name for role, name in models.items()}}
    environment |= {"PYTHONWARNINGS": "ignore", "PEER_VARIANT": variant, "PEER_FOLDER": str(folder)}
    environment |= _TUNING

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
            wait_until(is_up, 900)
            yield Running(process.pid, post, lambda reply: [top[0] for top in reply["classes"]])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
