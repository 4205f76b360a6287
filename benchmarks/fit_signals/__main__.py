"""Writes the signals' gates into the package, and prints the tables of docs/signals.md."""

import json
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.fit_signals import estimates, unfamiliarity
from benchmarks.results import start_workers


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    features, gates = FeatureCache(assets, cache), dict[str, Any]()
    with start_workers() as workers:
        for fitter in (estimates, unfamiliarity):
            numbers = range(len(fitter.list_cases()))
            found = workers.map(partial(fitter.gather, features), numbers)
            examples = [each for some in tqdm(found, total=len(numbers)) for each in some]
            gates |= fitter.fit(examples)
            left_out = {
                trade: fitter.fit([each for each in examples if each.trade != trade])
                for trade in {each.trade for each in examples}
            }
            click.echo(fitter.report(examples, gates, left_out) + "\n")
    rounded = {name: {n: round(w, 3) for n, w in gate.items()} for name, gate in gates.items()}
    path = Path(str(files("acclimate.signals") / "gates.json"))
    path.write_text(json.dumps(rounded, indent=2) + "\n")


if __name__ == "__main__":
    main()
