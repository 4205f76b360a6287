"""Compares generic extractors, and prints the tables of docs/benchmarks.md."""

from dataclasses import replace
from pathlib import Path

import click

from acclimate.options import GENERIC, MODEL
from benchmarks import streams
from benchmarks.comparisons import DEFAULT, compare, list_losses
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.results import Results, start_workers

_DINOV2_B = "vit_base_patch14_dinov2.lvd142m"
_EXTRACTORS = {
    "DINOv2-S": (GENERIC,),
    "DINOv2-B": (_DINOV2_B,),
    "ResNet-50": (MODEL,),
    "S + B": (GENERIC, _DINOV2_B),
}


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    setups = {n: replace(DEFAULT, seeds=1, generics=each) for n, each in _EXTRACTORS.items()}
    both = [*streams.main_cases(), *streams.stress_cases()]
    with start_workers() as workers:
        results = Results(FeatureCache(assets, cache), workers)
        click.echo(compare(results, setups, list(streams.main_cases())) + "\n")
        click.echo(list_losses(results, [(n, setups[n], both) for n in ("DINOv2-B", "ResNet-50")]))


if __name__ == "__main__":
    main()
