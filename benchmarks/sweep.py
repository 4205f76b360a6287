"""Scores `consensus` with other values of one of its constants, for choosing among them."""

from dataclasses import replace
from pathlib import Path

import click

from benchmarks import specialist_streams, streams
from benchmarks.comparisons import compare
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.results import Results, start_workers
from benchmarks.specialist import SETUPS


@click.command()
@assets_option
@cache_option
@click.option("--setup", type=click.Choice(list(SETUPS)[1:]), default="default")
@click.argument("name")
@click.argument("values", type=float, nargs=-1, required=True)
def main(assets: Path, cache: Path, setup: str, name: str, values: list[float]) -> None:
    setups = {
        f"{name} {value:g}": replace(SETUPS[setup], constants=((name, value),)) for value in values
    }
    cases = [*specialist_streams.shuffled_cases(), *streams.main_cases()]
    with start_workers() as workers:
        click.echo(compare(Results(FeatureCache(assets, cache), workers), setups, cases))


if __name__ == "__main__":
    main()
