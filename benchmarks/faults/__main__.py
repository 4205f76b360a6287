"""The commands behind the figures in docs/reliability.md."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import click

from acclimate.imaging.samples import Decoding
from acclimate_service.cli.replay.plan import Scenario
from benchmarks.faults import capacity, failover, fuzz, kills, large_learner, loads, memory
from benchmarks.faults.cluster import running_cluster
from benchmarks.features import assets_option
from benchmarks.harness import RedisServer, load_model, save_random_model, serving
from benchmarks.tables import format_table


@click.group()
@click.pass_context
def main(context: click.Context) -> None:
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))


def _small_models(folder: Path) -> list[object]:
    source = save_random_model("test_resnet", folder / "source", ["a", "b", "c"])
    generic = save_random_model("test_vit", folder / "generic")
    return ["--model", source, "--generic", generic, "--log-level", "warning"]


@main.command("kills")
@click.argument("store", type=click.Choice(["sqlite", "redis"]))
@click.option("--count", default=50)
@click.pass_obj
def kill(folder: Path, store: str, count: int) -> None:
    with RedisServer(folder) if store == "redis" else contextlib.nullcontext() as redis:
        flags = [*_small_models(folder), "--precision", "fp32"]
        flags += ["--state", redis.address if redis else folder]
        click.echo(dict(kills.kill_repeatedly(flags, count, redis)))


@main.command()
@click.option("--seconds", default=40)
@click.pass_obj
def overload(folder: Path, seconds: int) -> None:
    """With the default models."""
    with serving("--state", folder, "--log-level", "warning") as server:
        for name, value in asyncio.run(loads.overload(server, seconds)).items():
            click.echo(f"{name}: {value}")


@main.command()
@click.option("--images", default=100_000)
@click.pass_obj
def soak(folder: Path, images: int) -> None:
    with serving(*_small_models(folder), "--state", folder) as server:
        click.echo(f"Resident MB over each tenth: {loads.soak(server, images)}")


@main.command()
@click.option("--count", default=10_000)
@click.pass_obj
def streams(folder: Path, count: int) -> None:
    with serving(*_small_models(folder), "--state", folder, "--stream-memory", 16) as server:
        click.echo(loads.open_streams(server, count))


@main.command("failover")
@assets_option
@click.pass_obj
def fail_over(folder: Path, assets: Path) -> None:
    """On Ray Serve, with a PACS model on art paintings."""
    model = assets / "models/pacs_photo"
    scenario = Scenario(sources=[str(assets / "data/pacs/art_painting")], limit=1024)
    items = scenario.plan(scenario.scan(Path()), load_model(model).labels, Decoding())
    images, truth = [item.read() for item in items], [item.class_index or 0 for item in items]
    with (
        RedisServer(folder) as redis,
        running_cluster(
            {"model": model, "state": redis.address, "log_level": "warning"}
        ) as cluster,
    ):
        for kill in (False, True):
            streams = failover.spread_streams(cluster, f"kill-{kill}", 2)
            began = time.monotonic()
            run = failover.play(cluster, streams, images, kill=kill)
            click.echo(
                f"{'Killed' if kill else 'No fault'}: accuracy {run.score(truth):.1f}, "
                f"{run.failed} of {len(run.waits)} requests failed, "
                f"median wait {statistics.median(run.waits):.1f} s, "
                f"longest {max(run.waits):.1f} s, "
                f"replaced in {run.seconds_to_replace:.0f} s, "
                f"{len(run.answers) / (time.monotonic() - began):.0f} images/s"
            )


@main.command("capacity")
@click.pass_obj
def measure_capacity(folder: Path) -> None:
    """With the default models."""
    header = ["bank", "MB in memory", "MB in Redis", "a visit, ms", "kB written"]
    with RedisServer(folder) as redis:
        rows = [[str(size), *capacity.measure(redis, size)] for size in (2048, 512)]
    click.echo(format_table(header, rows))


@main.command()
def decoding() -> None:
    """What one image of 16 megapixels takes, in each costly format."""
    click.echo(format_table(["file", "estimate, MiB", "measured"], list(memory.measure_decoding())))


@main.command("memory")
@click.option("--threads", default=8)
@click.pass_obj
def measure_memory(folder: Path, threads: int) -> None:
    """With the default models, under small limits."""
    with RedisServer(folder) as redis:
        rows = list(memory.measure_server(redis, threads))
    click.echo(format_table(["load", "replies", "peak MiB so far", "bound"], rows))


@main.command("large-learner")
@click.argument("store", type=click.Choice(["sqlite", "redis"]))
@click.pass_obj
def store_large_learner(folder: Path, store: str) -> None:
    source = save_random_model("vit_base_patch16_224", folder / "source", ["a", "b", "c"])
    generic = save_random_model("test_vit", folder / "generic")
    with RedisServer(folder) if store == "redis" else contextlib.nullcontext() as redis:
        click.echo(large_learner.measure(source, generic, redis.address if redis else str(folder)))


@main.command("fuzz")
@click.pass_obj
def fuzz_server(folder: Path) -> None:
    with serving(*_small_models(folder), "--state", folder) as server:
        click.echo(fuzz.run_schemathesis(server, examples=100).stdout)
        click.echo(f"Damaged images: {dict(fuzz.post_damaged_images(server, 500))}")


if __name__ == "__main__":
    main()
