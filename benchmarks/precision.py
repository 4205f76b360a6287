"""Compares the engines that `auto` picks with fp32, by their accuracy on the eleven groups."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.results import Results
from benchmarks.scoring import Setup
from benchmarks.streams import main_cases
from benchmarks.tables import format_table


@click.command()
@assets_option
@cache_option
@click.option("--seeds", default=3, help="Orders of each stream.")
def main(assets: Path, cache: Path, seeds: int) -> None:
    columns = {}
    with ThreadPoolExecutor(1) as worker:
        for setup in (Setup("source", seeds=1), Setup("consensus", seeds=seeds)):
            for precision in ("fp32", "auto"):
                features = FeatureCache(assets, Path(f"{cache}-{precision}"), precision)
                scores = Results(features, worker).by_group(setup, list(main_cases()))
                columns[f"{setup.method}, {precision}"] = scores
    rows = [[g, *(f"{each[g].class_mean:.1f}" for each in columns.values())] for g in scores]
    click.echo(format_table(["group", *columns], rows))


if __name__ == "__main__":
    main()
