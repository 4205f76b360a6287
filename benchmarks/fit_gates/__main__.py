"""Writes the gates into the package, and those fitted without each data set into the cache."""

import json
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import Any

import click
from tqdm import tqdm

from acclimate.bank.probe import Probe
from acclimate.options import GENERIC
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.fit_gates import predictors, trust
from benchmarks.results import start_workers
from benchmarks.scoring import LEFT_OUT
from benchmarks.specialist_streams import shuffled_cases

# The benchmarks use 0, 1 and 2.
_SEEDS = {predictors: (3, 4), trust: (3,)}


def _fit(gathered: dict[Any, list[Any]], without: str = "") -> dict[str, dict[str, float]]:
    return {
        name: {statistic: round(weight, 3) for statistic, weight in gate.items()}
        for fitter, examples in gathered.items()
        for name, gate in fitter.fit([each for each in examples if each.trade != without]).items()
    }


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    features = FeatureCache(assets, cache)
    gathered: dict[Any, list[Any]] = {fitter: [] for fitter in _SEEDS}
    with start_workers() as workers:
        for fitter, seeds in _SEEDS.items():
            numbers = range(len(fitter.list_cases()))
            for seed in seeds:
                found = workers.map(partial(fitter.gather, features, seed), numbers, chunksize=4)
                gathered[fitter] += [e for some in tqdm(found, total=len(numbers)) for e in some]
    text = json.dumps(_fit(gathered), indent=2)
    Path(str(files("acclimate.methods.consensus") / "gates.json")).write_text(text + "\n")
    click.echo(text)
    references = (case.encode_reference(features, [GENERIC]) for case in shuffled_cases())
    margins = {probe.source_margin or 0.0 for each in references if (probe := Probe.find(each))}
    click.echo(f"usual_margin: {median(margins):.0f}")
    trades = {each.trade for examples in gathered.values() for each in examples}
    (cache / LEFT_OUT).write_text(json.dumps({each: _fit(gathered, each) for each in trades}))


if __name__ == "__main__":
    main()
