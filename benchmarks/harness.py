"""Real processes and small models, for the benchmarks and the tests alike."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

import httpx
import psutil
import redis
import timm
import torch
from prometheus_client.parser import text_string_to_metric_families
from timm.models import save_for_hf

from acclimate import Adapter
from acclimate.bank.reference import Reference
from acclimate.classifiers.loading import SourceModel, load_source
from acclimate.engines.renormaliser import Renormaliser
from acclimate.learners.online import CreateLearner
from acclimate.options import BANK_CAPACITY, METHOD, ModelOptions, StreamSettings
from acclimate.streams import StreamManager
from acclimate.streams.stream import Stream, StreamConfig
from acclimate.streams.student import Tuning
from acclimate_service.settings import Settings
from acclimate_service.storage.opening import open_pool
from acclimate_service.storage.pool import DurablePool

_TUNING = Tuning()


def load_model(model: Any, **options: Any) -> SourceModel:
    return load_source(ModelOptions(model, **options))


def new_stream(
    method: str = METHOD,
    capacity: int = BANK_CAPACITY,
    create_learner: CreateLearner | None = None,
    reference: Reference | None = None,
    renormaliser: Renormaliser | None = None,
    class_names: Sequence[str] = (),
    shortcut: Tuning | None = _TUNING,
    **settings: Any,
) -> Stream:
    """One that takes features, with no models behind it."""
    defaults = StreamSettings(method=method, **settings)
    config = StreamConfig(
        defaults,
        capacity,
        class_names=class_names,
        create_learner=create_learner,
        reference=reference,
        renormaliser=renormaliser,
        shortcut=shortcut,
    )
    return Stream("test", config)


@contextlib.contextmanager
def keep_streams(adapter: Adapter, address: str, **settings: Any) -> Iterator[DurablePool]:
    """Puts an adapter's streams in a store, as a server's are."""
    with open_pool(adapter.manager.factory, Settings(state=address, **settings)) as pool:
        adapter.manager = StreamManager(pool)
        yield pool


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def measure_resident_mb(pid: int) -> float:
    """Of the process and all that it has started."""
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def save_random_model(name: str, folder: Path, labels: Sequence[str] = ()) -> str:
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=len(labels) or None)
    save_for_hf(model, str(folder), {"label_names": list(labels)}, safe_serialization=True)
    return str(folder)


def as_form(files: Sequence[bytes]) -> list[tuple[str, tuple[str, bytes]]]:
    return [("images", ("image", file)) for file in files]


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "acclimate_service", *map(str, arguments)]


class Server(httpx.Client):
    banner: str
    process: subprocess.Popen[str]

    def read_metrics(self) -> dict[tuple[str, ...], float]:
        """By name, and then the values of the labels in the order of their names."""
        return {
            (sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
        }


@contextlib.contextmanager
def serving(
    *arguments: object,
    env: Mapping[str, str] | None = None,
    program: Sequence[str] | None = None,
    log: IO[str] | None = None,
) -> Iterator[Server]:
    """A real server process on a free port, and a client of it."""
    line = [*(program or command()), "serve", "--port", "0", *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    pipe = subprocess.PIPE
    with subprocess.Popen(line, stdout=pipe, stderr=log, text=True, env=environment) as process:
        try:
            banner = ""
            while "curl" not in banner:
                if not (process.stdout and (printed := process.stdout.readline())):
                    raise ChildProcessError(f"the server exited with {process.wait()}")
                banner += printed
            with Server(base_url=re.findall(r"Ready at (\S+)", banner)[0], timeout=300) as server:
                server.banner, server.process = banner, process
                yield server
        finally:
            process.terminate()


class RedisServer:
    def __init__(self, folder: Path) -> None:
        self._port = find_free_port()
        self._folder = folder
        self.address = f"redis://:hunter2@127.0.0.1:{self._port}/0"

    def __enter__(self) -> Self:
        settings = {"port": self._port, "bind": "127.0.0.1", "dir": self._folder}
        settings |= {"appendonly": "yes", "appendfsync": "always", "requirepass": "hunter2"}
        flags = [str(part) for name, value in settings.items() for part in (f"--{name}", value)]
        self._process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        wait_until(self._answers)
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def broken(self) -> Iterator[None]:
        """Killed with no warning, and then started again on its files."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def connect(self) -> redis.Redis:
        return redis.Redis.from_url(self.address)

    def _answers(self) -> bool:
        with contextlib.suppress(redis.ConnectionError), self.connect() as client:
            return bool(client.ping())
        return False
