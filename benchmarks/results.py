"""Scores every case under a setup, on all cores."""

import multiprocessing
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import astuple, dataclass, field
from functools import cache, partial

import numpy as np
import torch
from tqdm import tqdm

import benchmarks.ablations  # noqa: F401  # Worker processes need them registered too.
from benchmarks import specialist_streams
from benchmarks.features import FeatureCache
from benchmarks.scoring import Score, Setup, play
from benchmarks.streams import Case, all_cases


def start_workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        None, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    )


def _average(scores: Iterable[Score]) -> Score:
    return Score(*np.mean([astuple(each) for each in scores], axis=0).tolist())


@cache
def _name_cases() -> dict[str, Case]:
    return all_cases() | {case.name: case for case in specialist_streams.all_cases()}


def _score_case(features: FeatureCache, setup: Setup, name: str) -> Score:
    # Cases hold closures, so they cross to a worker by name.
    return _average(play(features, _name_cases()[name], setup, seed) for seed in range(setup.seeds))


@dataclass(frozen=True)
class Results:
    cache: FeatureCache
    workers: Executor
    _scores: dict[tuple[Setup, str], Score] = field(default_factory=dict)

    def by_case(self, setup: Setup, cases: Sequence[Case]) -> list[Score]:
        missing = [case for case in cases if (setup, case.name) not in self._scores]
        # Fills the feature cache here, so that workers only read it.
        for images, model in {(each, case.model) for case in missing for each in case.sets}:
            self.cache.encode(images, model, setup.generics)
        names = [case.name for case in missing]
        scores = self.workers.map(partial(_score_case, self.cache, setup), names)
        for name, result in zip(tqdm(names, setup.method, leave=False), scores, strict=True):
            self._scores[setup, name] = result
        return [self._scores[setup, case.name] for case in cases]

    def by_group(self, setup: Setup, cases: Sequence[Case]) -> dict[str, Score]:
        """Ends with "mean", in which each group weighs the same."""
        groups = defaultdict(list)
        for case, result in zip(cases, self.by_case(setup, cases), strict=True):
            groups[case.group].append(result)
        means = {group: _average(scores) for group, scores in groups.items()}
        return means | {"mean": _average(means.values())}
