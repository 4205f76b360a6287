"""Times acclimate and its peers, one after another, and prints the tables of docs/speed.md."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

from acclimate import Adapter, options
from acclimate.engines.devices import choose_device
from benchmarks.features import FeatureCache, cache_option
from benchmarks.harness import measure_resident_mb, save_random_model
from benchmarks.speed import library
from benchmarks.speed.scenes import SCENES, File, enlarge, list_files
from benchmarks.speed.servers import Running, run_acclimate, run_peer
from benchmarks.speed.traffic import Traffic
from benchmarks.tables import format_table

_OURS, _NO_SHORTCUT, _ALONE = "acclimate", "acclimate, no shortcut", "acclimate, source alone"
_PEERS = ("LitServe, compiled", "LitServe, openvino", "mosec, compiled", "mosec, openvino")
_LOADS = ("steady", "1 image", "bulk", "shifted", "changing", "12 megapixels")
# The others' speed does not depend on what they have seen.
_WARM_UP, _SHORT_WARM_UP = 768, 32
_COLUMNS = ["load", "server", "images per second", "accuracy", "p50, ms", "p99, ms", "MB"]


@dataclass(frozen=True)
class Bench:
    list_files: Callable[[str], list[File]]
    loads: Sequence[str]
    seconds: float
    clients: int
    rate: float

    async def measure(self, name: str, server: Running) -> None:
        def report(
            load: str, traffic: Traffic, rate: float = 0, times: Sequence[float] = ()
        ) -> None:
            right = traffic.is_right
            cells = [f"{rate:.1f}" if rate else ""]
            cells += [f"{np.mean(right):.1%} of {len(right)}" if right and rate else ""]
            cells += [f"{np.percentile(times, p):.0f}" if times else "" for p in (50, 99)]
            cells += [f"{measure_resident_mb(server.pid):.0f}"]
            click.echo(f"| {' | '.join([load, name, *cells])} |")

        async with self._warm_up(name, server, "steady") as traffic:
            if "steady" in self.loads:
                report("steady", traffic, await traffic.saturate(8, self.clients, self.seconds))
            if "1 image" in self.loads:
                report("1 image", traffic, times=await traffic.pace(self.rate, 2 * self.seconds))
            if "bulk" in self.loads and name == _OURS:
                async with Traffic.open(server, "bulk", self.list_files("shifted")) as bulk:
                    report("1 beside 512", traffic, times=await traffic.time_beside(bulk, 512))
        for load in ("shifted", "changing"):
            if load in self.loads and name not in (_ALONE, _NO_SHORTCUT):
                async with self._warm_up(name, server, load) as traffic:
                    report(load, traffic, await traffic.saturate(8, self.clients, self.seconds))
        if (load := "12 megapixels") in self.loads:
            large = enlarge(self.list_files("steady")[-32:], (4000, 3000))
            async with Traffic.open(server, load, large) as traffic:
                report(load, traffic, await traffic.saturate(8, self.clients, self.seconds))

    @contextlib.asynccontextmanager
    async def _warm_up(self, name: str, server: Running, content: str) -> AsyncIterator[Traffic]:
        """Every server is then timed on the same images."""
        count = _WARM_UP if name == _OURS and content != "changing" else _SHORT_WARM_UP
        files = self.list_files(content)[_WARM_UP - count :]
        async with Traffic.open(server, content, files) as traffic:
            for _ in range(count // 32):
                await traffic.send(32)
            yield traffic


def _time_library(models: dict[str, str], files: Sequence[bytes], *, train: bool) -> None:
    adapter = Adapter(models["model"], generic=models["generic"])
    if train:
        ours, plain = library.time_steps(adapter, files, 32)
        click.echo(f"A pSTarC step on 32 images: {ours:.2f} s; in plain fp32, {plain:.2f} s.")
        click.echo(f"adapt, one epoch of 128: {library.time_adapt(models, files[:128]):.0f} s.")
        return
    click.echo(format_table(["", "images per second"], library.time_library(adapter, files)))
    click.echo(
        format_table(["rows", *options.SEARCHES], library.time_searches(choose_device("auto")))
    )


@click.command()
@click.option("--assets", envvar="ACCLIMATE_ASSETS", type=click.Path(exists=True, path_type=Path))
@cache_option
@click.option("--scene", type=click.Choice(list(SCENES)), default="default")
@click.option("--random-weights", is_flag=True, help="And made-up images, with no download.")
@click.option("--seconds", default=30.0, help="For each throughput. A latency gets twice that.")
@click.option("--rate", type=float, help="Single images per second, for their latency.")
@click.option("--images", default=2048, help="How many to prepare. After those, they repeat.")
@click.option("--only", multiple=True, help="`library`, `training`, or the name of a server.")
@click.option("--load", "loads", multiple=True, type=click.Choice(_LOADS), default=_LOADS)
def main(
    assets: Path | None,
    cache: Path,
    scene: str,
    random_weights: bool,
    seconds: float,
    rate: float | None,
    images: int,
    only: Sequence[str],
    loads: Sequence[str],
) -> None:
    if not (assets or random_weights):
        raise click.UsageError("Give --assets, or --random-weights.")
    features = FeatureCache(assets, cache) if assets and not random_weights else None
    find_files = partial(list_files, features, SCENES[scene], earlier=_WARM_UP, timed=images)
    clients, usual_rate = (64, 100) if torch.cuda.is_available() else (4, 4)
    bench = Bench(find_files, loads, seconds, clients, rate or usual_rate)
    contents = [each.content for each in find_files("steady")]
    with tempfile.TemporaryDirectory() as folder:
        models = {"model": SCENES[scene].model, "generic": options.GENERIC}
        for role, name in models.items():
            models[role] = (
                features.locate(name) if features else save_random_model(name, Path(folder, role))
            )
        # The nearest that it comes to having no extractor.
        speck = models | {"generic": library.save_speck(Path(folder, "speck"))}
        servers = {
            _OURS: partial(run_acclimate, models),
            _NO_SHORTCUT: partial(run_acclimate, models, "--no-shortcut"),
            _ALONE: partial(run_acclimate, speck, "--method", "source", "--no-shortcut"),
        } | {name: partial(run_peer, models, name, contents[:64], cache) for name in _PEERS}
        click.echo(format_table(_COLUMNS, []))
        for name, start in servers.items():
            if name in (only or servers):
                with start() as server:
                    asyncio.run(bench.measure(name, server))
        for name in ("library", "training"):
            if name in (only or [name]):
                _time_library(models, contents, train=name == "training")


if __name__ == "__main__":
    main()
