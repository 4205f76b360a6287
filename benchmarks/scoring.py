"""Plays one stream through the server's own `Stream`, and scores the answers."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from acclimate.bank.suggestions import suggest_rows
from acclimate.engines.encoder import Encoded
from acclimate.options import GENERIC
from acclimate_service.cli.replay.feedback import Feedback, Labeller
from acclimate_service.cli.replay.report import class_mean
from benchmarks.harness import new_stream

_CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Setup:
    method: str
    batch_size: int = 32
    seeds: int = 3
    feedback: Feedback = field(default_factory=Feedback)
    generics: tuple[str, ...] = (GENERIC,)


@dataclass(frozen=True)
class Score:
    class_mean: float
    plain: float
    calibration_error: float


def play(images: Encoded, truth: Tensor, setup: Setup, *, bank_capacity: int, seed: int) -> Tensor:
    """The class probabilities that each image got when it arrived."""
    stream = new_stream(setup.method, bank_capacity)
    labeller = Labeller(setup.feedback, classes=images.logits.shape[1], seed=seed)
    answers = []
    for positions in torch.arange(len(images)).split(setup.batch_size):
        batch = images.select(positions.tolist())
        answers.append(stream.answer(batch).probabilities)
        seen = list(zip(batch.ids, truth[positions].tolist(), strict=True))
        if due := labeller.watch(stream.name, seen):
            ids = [stream.bank.ids[row] for row in suggest_rows(stream.bank, due)]
            stream.bank.set_labels(labeller.label(ids))
    return torch.cat(answers)


def score(answers: Tensor, truth: Tensor) -> Score:
    confidence, classes = answers.max(1)
    correct = (classes == truth).float()
    bins = (confidence * _CALIBRATION_BINS).long().clamp_max(_CALIBRATION_BINS - 1)
    error = bins.bincount(confidence - correct).abs().sum() / len(truth)
    return Score(
        class_mean(correct.numpy(), truth.numpy()), 100 * float(correct.mean()), float(error)
    )
