"""Runs every speed benchmark, one thing at a time, and prints the tables of docs/speed.md."""

import asyncio
import contextlib
import io
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import islice
from pathlib import Path

import click

from acclimate import Adapter, options
from acclimate.engines.devices import choose_device
from acclimate.imaging.synthetic import draw_sample
from acclimate.streams.journal import Journal
from acclimate.types import StreamKey
from acclimate_service.storage import Write
from acclimate_service.storage.opening import open_store
from acclimate_service.storage.summaries import write_summary
from benchmarks.harness import RedisServer, save_random_model
from benchmarks.labelling_cost import vary_endlessly
from benchmarks.speed import library
from benchmarks.speed.servers import Running, run_acclimate, run_peer
from benchmarks.speed.traffic import WORKLOADS, Traffic, Workload, resize_all
from benchmarks.tables import format_table

type Start = Callable[[], AbstractContextManager[Running]]


def _read_files(folder: Path | None) -> list[bytes]:
    if folder:
        paths = sorted(folder.rglob("*.jpg"))
        return [path.read_bytes() for path in random.Random(0).sample(paths, len(paths))]
    files = []
    for seed in range(1280):
        draw_sample(seed).resize((400, 300)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return files


def _fill_bank(adapter: Adapter, files: Sequence[bytes]) -> Write:
    """Fills the stream "full" from these images' features, and returns it as a store holds it."""
    images = adapter.manager.encoder.encode(list(map(adapter.manager.encoder.prepare, files)))
    for batch in islice(vary_endlessly(images, 256), options.BANK_CAPACITY // 256):
        adapter.manager.answer(StreamKey("", "full"), batch, top_k=1, explain=False)
    with adapter.manager.pool.use(StreamKey("", "full")) as stream:
        return Write(
            Journal(stream).collect(bulk=True, final=True), write_summary(stream.describe())
        )


@contextlib.contextmanager
def _run_on_store(
    models: Mapping[str, str], kind: str, workloads: Sequence[Workload], full: Write
) -> Iterator[Running]:
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(tempfile.TemporaryDirectory())
        if kind == "redis":
            address = stack.enter_context(RedisServer(Path(address))).address
        with contextlib.closing(open_store(address)) as store:
            for name in (n for each in workloads if each.bank == "full" for n in each.stream_names):
                store.write(StreamKey("", name), "benchmark", full)
        started = time.perf_counter()
        running = stack.enter_context(run_acclimate(models, "none" if kind == "none" else address))
        click.echo(f"Ready after {time.perf_counter() - started:.1f} s.", err=True)
        yield running


def _list_servers(
    models: Mapping[str, str], full: Write, load_names: Sequence[str]
) -> list[tuple[str, Start, list[Workload]]]:
    def choose(workloads: list[Workload]) -> list[Workload]:
        return [each for each in workloads if each.name in (load_names or [each.name])]

    def ours(name: str, kind: str, workloads: list[Workload]) -> tuple[str, Start, list[Workload]]:
        workloads = choose(workloads)
        return name, partial(_run_on_store, models, kind, workloads, full), workloads

    def peer(name: str, variant: str, count: int) -> tuple[str, Start, list[Workload]]:
        start = partial(run_peer, models, name.lower(), variant)
        return f"{name}, {variant}", start, choose(WORKLOADS[:count])

    return [
        ours("acclimate", "sqlite", WORKLOADS),
        ours("acclimate, no store", "none", WORKLOADS[-1:]),
        *(
            [ours("acclimate, Redis", "redis", WORKLOADS[-1:])]
            if shutil.which("redis-server")
            else []
        ),
        peer("LitServe", "compiled", len(WORKLOADS)),
        peer("mosec", "compiled", 3),
        peer("LitServe", "bf16", 2),
        peer("LitServe", "fp32", 2),
        peer("mosec", "fp32", 1),
        peer("LitServe", "source", 1),
    ]


@click.command()
@click.option("--images", type=click.Path(exists=True, path_type=Path), help="Or made-up ones.")
@click.option("--random-weights", is_flag=True, help="For a machine that can download none.")
@click.option("--seconds", default=6.0, help="For each throughput, and each latency.")
@click.option("--only", multiple=True, help="`library`, `training`, or the name of a server.")
@click.option("--load", "load_names", multiple=True, help="The name of a load.")
def main(
    images: Path | None,
    random_weights: bool,
    seconds: float,
    only: Sequence[str],
    load_names: Sequence[str],
) -> None:
    files, device = _read_files(images), choose_device("auto")
    models = {"model": options.MODEL, "generic": options.GENERIC}
    with tempfile.TemporaryDirectory() as folder:
        if random_weights:
            models = {role: save_random_model(n, Path(folder, role)) for role, n in models.items()}
        adapter = Adapter(models["model"], generic=models["generic"])
        full, files = _fill_bank(adapter, files[:256]), files[256:]
        if not only or "library" in only:
            rows = library.time_library(adapter, files, "full")
            click.echo(format_table(["", "images a second"], rows) + "\n")
            click.echo(format_table(["rows", *options.SEARCHES], library.time_searches(device)))

        resized = cache(partial(resize_all, files))
        clients, rate = (64, 200) if device.type == "cuda" else (4, 8)
        click.echo(
            format_table(["load", "server", "images a second", "p50, ms", "p99, ms", "MB"], [])
        )
        for name, start, workloads in _list_servers(models, full, load_names):
            if not workloads or (only and name not in only):
                continue
            loads = [(workload, resized(workload.size)) for workload in workloads]
            with start() as server:
                for workload, own_files in loads:
                    traffic = Traffic(server, workload, own_files)
                    found = asyncio.run(
                        traffic.measure(seconds=seconds, clients=clients, images_a_second=rate)
                    )
                    click.echo(
                        f"| {workload.name} | {name} | {found.images_a_second:.1f} "
                        f"| {found.p50:.0f} | {found.p99:.0f} | {found.peak_mb:.0f} |"
                    )
        if not only or "training" in only:
            ours, plain = library.time_steps(adapter, files, 32)
            click.echo(f"\nA pSTarC step on 32 images: {ours:.2f} s; in plain fp32, {plain:.2f} s.")
            click.echo(f"adapt, one epoch of 128: {library.time_adapt(models, files[:128]):.0f} s.")


if __name__ == "__main__":
    main()
