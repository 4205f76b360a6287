"""Plays one stream through the server's own `Stream`, and scores the answers."""

import json
import random
from dataclasses import dataclass, field, replace
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from acclimate.bank import SKIPPED
from acclimate.bank.suggestions import suggest_rows
from acclimate.methods.consensus import Consensus
from acclimate.methods.consensus.constants import Constants
from acclimate.options import GENERIC, METHODS
from acclimate.streams.student import Tuning
from acclimate_service.cli.replay.details import measure_calibration
from acclimate_service.cli.replay.feedback import Feedback, Labeller
from acclimate_service.cli.replay.report import class_mean
from benchmarks.features import FeatureCache
from benchmarks.harness import new_stream
from benchmarks.renormalising import find_renormaliser
from benchmarks.streams import Case
from benchmarks.variants import register_variant

LEFT_OUT = "gates-left-out.json"
_END = 128


@dataclass(frozen=True)
class Setup:
    method: str
    batch_size: int = 32
    seeds: int = 3
    feedback: Feedback = field(default_factory=Feedback)
    labels_at_random: bool = False
    """Or else, the images that the stream suggests."""
    generics: tuple[str, ...] = (GENERIC,)
    reference: bool = False
    knows: tuple[str, ...] = ()
    """Which of `classes` and `priors` the stream is told."""
    renormalise: bool = True
    shortcut: Tuning | None = field(default_factory=Tuning)
    left_out: bool = False
    """Whether the gates are those that were fitted without the stream's data set."""
    constants: tuple[tuple[str, Any], ...] = ()
    """Changes to those of `consensus`."""


@dataclass(frozen=True)
class Score:
    class_mean: float
    plain: float
    calibration_error: float
    rarest_recall: float = 0.0
    skipped: float = 0.0
    """Per cent of all the images."""
    skipped_at_end: float = 0.0


def play(features: FeatureCache, case: Case, setup: Setup, seed: int) -> Score:
    """Scores the class probabilities that each image got when it arrived."""
    images, truth, scored = case.build(features, setup.generics, seed)
    stream = new_stream(
        _name_method(features, setup, case.sets[0].trade),
        case.bank_capacity,
        reference=case.encode_reference(features, setup.generics) if setup.reference else None,
        renormaliser=find_renormaliser(features, case.model)
        if setup.renormalise and images.crops
        else None,
        class_names=list(map(str, range(images.logits.shape[1]))),
        shortcut=setup.shortcut,
    )
    present, sizes = truth.unique(return_counts=True)
    known = {
        "classes": present.tolist(),
        "priors": dict(zip(present.tolist(), sizes.tolist(), strict=True)),
    }
    stream.configure({name: known[name] for name in {*setup.knows, "classes"} if setup.knows})
    labeller = Labeller(setup.feedback, classes=images.logits.shape[1], seed=seed)
    answers, skipped, rng = [], list[bool](), random.Random(seed)
    for positions in torch.arange(len(images)).split(setup.batch_size):
        batch = images.select(positions.tolist())
        answers.append(stream.answer(batch).probabilities)
        skipped += (stream.bank.route[stream.bank.find_rows(batch.ids)] == SKIPPED).tolist()
        seen = list(zip(batch.ids, truth[positions].tolist(), strict=True))
        if due := labeller.watch(stream.name, seen):
            if setup.labels_at_random:
                ids = rng.sample(list(batch.ids), due)
            else:
                ids = [stream.bank.ids[row] for row in suggest_rows(stream.bank, due)]
            stream.bank.set_labels(labeller.label(ids))
    last = -case.scored_last
    return replace(
        score(torch.cat(answers)[scored][last:], truth[scored][last:]),
        skipped=100 * mean(skipped),
        skipped_at_end=100 * mean(skipped[-_END:]),
    )


def _name_method(features: FeatureCache, setup: Setup, trade: str) -> str:
    changes = dict(setup.constants)
    if setup.left_out:
        changes["gates"] = json.loads((features.folder / LEFT_OUT).read_bytes())[trade]
    if changes:
        register_variant(METHODS, "variant", Consensus, constants=Constants(**changes))
    return "variant" if changes else setup.method


def score(answers: Tensor, truth: Tensor) -> Score:
    confidence, classes = answers.max(1)
    correct = (classes == truth).float()
    present, sizes = truth.unique(return_counts=True)
    return Score(
        class_mean(correct.numpy(), truth.numpy()),
        100 * float(correct.mean()),
        measure_calibration(confidence.numpy(), correct.numpy()).error / 100,
        100 * float(correct[truth == present[sizes.argmin()]].mean()),
    )
