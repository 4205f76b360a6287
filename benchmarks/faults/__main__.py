"""The commands behind the figures in docs/reliability.md."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import click

from benchmarks.faults import fuzz, kills, loads
from benchmarks.harness import RedisServer, save_random_model, serving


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


@main.command("fuzz")
@click.pass_obj
def fuzz_server(folder: Path) -> None:
    with serving(*_small_models(folder), "--state", folder) as server:
        click.echo(fuzz.run_schemathesis(server, examples=100).stdout)
        click.echo(f"Damaged images: {dict(fuzz.post_damaged_images(server, 500))}")


if __name__ == "__main__":
    main()
