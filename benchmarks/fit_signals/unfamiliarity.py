"""Fits the score `unfamiliar`: logistic regressions that tell strangers from known images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from acclimate.gates import Gate
from acclimate.signals.unfamiliarity import describe_images, find_limit, score_images
from acclimate_service.cli.replay.details import SURE, measure_auroc
from benchmarks import specialist_streams as specialist
from benchmarks import streams
from benchmarks.features import FeatureCache
from benchmarks.fit_signals.playing import play
from benchmarks.strangers import NO_CLASS, stranger_cases
from benchmarks.streams import Case
from benchmarks.tables import format_table

_LONGEST = 480
_ALLOWED_RISE = 0.1


@dataclass(frozen=True)
class Example:
    """One stream. Each tensor has a value for each image."""

    trade: str
    group: str
    statistics: dict[str, dict[str, Tensor]]
    is_stranger: Tensor
    own_confidence: Tensor
    confidence: Tensor
    """Adapted, before any limit."""


def list_cases() -> list[tuple[str, Case]]:
    plain = [*specialist.shuffled_cases(), *list(specialist.skewed_cases())[::6]]
    plain += (
        case
        for case in streams.main_cases()
        if case.order is streams.shuffled and len(case.sets) == 1
    )
    return [
        *((case.group, case) for case in stranger_cases(0.2)),
        *(("half of the stream", case) for case in list(stranger_cases(0.5))[::3]),
        *(("no strangers", case) for case in plain),
    ]


def gather(features: FeatureCache, number: int) -> list[Example]:
    group, case = list_cases()[number]
    batches, ends = defaultdict(list), {}
    for stream, rows, classes in play(features, case, _LONGEST):
        batches[stream].append(describe_images(stream.bank, rows, stream.bank.adapted[rows]))
        ends[stream] = torch.tensor([classes[id_] == NO_CLASS for id_ in stream.bank.ids])
    return [
        Example(
            case.sets[0].trade,
            group,
            {
                g: {n: torch.cat([b[g][n] for b in found]) for n in each}
                for g, each in found[0].items()
            },
            ends[stream],
            stream.bank.logits.softmax(1).amax(1),
            stream.bank.adapted_confidence.clone(),
        )
        for stream, found in batches.items()
    ]


def fit(examples: Sequence[Example]) -> dict[str, Gate]:
    gates: dict[str, Gate] = {}
    for name in ("stream", "reference"):
        own = [each for each in examples if name in each.statistics]
        table = torch.cat([torch.stack(list(e.statistics[name].values()), 1) for e in own])
        model = LogisticRegression().fit(table, torch.cat([each.is_stranger for each in own]))
        weights = [*model.intercept_.tolist(), *model.coef_[0].tolist()]
        gates[f"unfamiliar_{name}"] = dict(
            zip(["intercept", *own[0].statistics[name]], weights, strict=True)
        )
    return gates


def report(
    examples: Sequence[Example], _: dict[str, Gate], left_out: Mapping[str, dict[str, Gate]]
) -> str:
    """Each stream is scored by gates that were fitted without its data set."""
    groups = defaultdict(list)
    for each in examples:
        groups["reference" in each.statistics, each.group].append(
            _score(each, left_out[each.trade])
        )
    rows = []
    for (has_reference, group), scores in sorted(groups.items()):
        flagged, auroc, own, unlimited, limited = np.array(scores).T
        over = f"{np.sum(limited - own > _ALLOWED_RISE)} of {len(scores)}"
        cells = [
            f"{auroc.mean():.2f}",
            *(f"{e.mean():.0%}" for e in (own, unlimited, limited)),
            over,
        ]
        cells = cells if np.isfinite(auroc).all() else [""] * len(cells)
        rows.append([group, "yes" if has_reference else "no", f"{flagged.mean():.1%}", *cells])
    columns = ["strangers", "reference", "known ones flagged", "AUROC", "sure: your model"]
    return format_table([*columns, "with no limit", "as served", "10 points over"], rows)


def _score(example: Example, gates: dict[str, Gate]) -> list[float]:
    score, highest = score_images(example.statistics, gates)
    is_stranger, own = example.is_stranger, example.own_confidence
    flagged = float((score[~is_stranger] > 0.5).float().mean())
    if not is_stranger.any():
        return [flagged, *[np.nan] * 4]
    confidences = own, example.confidence, example.confidence.minimum(find_limit(own, highest))
    sure = [float((each[is_stranger] > SURE).float().mean()) for each in confidences]
    return [flagged, measure_auroc(score[is_stranger], score[~is_stranger]), *sure]
