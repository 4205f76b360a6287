"""Predicts a method's answers from the source's outputs alone, and knows where it can.

It is a Gaussian process on the source's features. Its leave-one-out predictions come in closed
form, so its thresholds are set on images that it was not fitted on, at no further cost.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import State
from acclimate.bank.geometry import multiply
from acclimate.signals.unfamiliarity import UNFAMILIAR

_POWERS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_TINY = 1e-4


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """`benchmarks.shortcut --sweep` compares other values."""

    warm_up: int = 256
    """Images that all go through the extractor, at the start and after a change."""
    sampled: int = 64
    """After that, an image is sampled with a chance of this over the images so far."""
    least_sampled: float = 1 / 32
    least_skipped: tuple[float, float] = (0.75, 0.2)
    """The share that a student must be sure of, after the warm-up and once the bank is `mature`.
    A hard stream goes on gaining from evidence, and skipping gives it less.
    """
    mature: int = 1024
    disagreement: float = 0.005
    """The share of all images that may be skipped and get another answer for it."""
    novel: float = 0.03
    """The share of images, those least like any in the fit, that is never skipped."""
    kernel_scale: float = 2.0
    noise: float = 0.1


class Examples(NamedTuple):
    """Images that the method has answered. Each tensor has a row for each."""

    source_features: Tensor
    own: Tensor
    """The source's class probabilities."""
    answers: Tensor
    unfamiliarity: Tensor
    """The two scores of `measure_unfamiliarity`."""
    generic_features: Tensor


class Guess(NamedTuple):
    answers: Tensor
    unfamiliarity: Tensor
    generic_features: Tensor
    is_sure: Tensor


class Thresholds(NamedTuple):
    sure_share: float
    """Of the examples, each left out in turn."""
    source_share: float
    """1 if the student corrects the source's probabilities, and 0 if it replaces them."""
    least_margin: float
    most_variance: float
    power: float
    """Makes its confidences as high as the method's."""


@dataclass(frozen=True)
class Student:
    thresholds: Thresholds
    tuning: Tuning
    centre: Tensor
    inputs: Tensor
    inverse: Tensor
    """Of the examples' kernel, with its noise."""
    targets: Tensor
    """[examples, classes + 2 + width], less `offset`: answers, unfamiliarity, generic features."""
    offset: Tensor

    @classmethod
    def fit(cls, examples: Examples, tuning: Tuning) -> Self:
        centre = examples.source_features.mean(0)
        inputs = normalize(examples.source_features - centre)
        kernel = _to_kernel(multiply(inputs, inputs.T), tuning)
        kernel.diagonal().add_(tuning.noise)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel)).contiguous()
        thresholds = _choose_thresholds(examples, inverse, tuning)
        answers = examples.answers - thresholds.source_share * examples.own
        columns = answers, examples.unfamiliarity.logit(_TINY), examples.generic_features
        offset = (targets := torch.cat(columns, 1)).mean(0)
        return cls(thresholds, tuning, centre, inputs, inverse, targets - offset, offset)

    def guess(self, source_features: Tensor, own: Tensor) -> Guess:
        """`own` are the source's class probabilities."""
        thresholds, classes = self.thresholds, own.shape[1]
        kernel = _to_kernel(normalize(source_features - self.centre) @ self.inputs.T, self.tuning)
        weights = kernel @ self.inverse
        found = self.offset.addmm(weights, self.targets)
        answers = found[:, :classes] + thresholds.source_share * own
        unfamiliarity = found[:, classes : classes + 2].sigmoid()
        is_usual = 1 - (weights * kernel).sum(1) <= thresholds.most_variance
        is_sure = is_usual & (_measure_margins(answers) >= thresholds.least_margin)
        answers = _sharpen(answers, thresholds.power)
        return Guess(answers, unfamiliarity, normalize(found[:, classes + 2 :]), is_sure)

    def save(self) -> State:
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        return self.thresholds._asdict(), tensors

    @classmethod
    def load(cls, state: State, tuning: Tuning) -> Self:
        notes, tensors = state
        return cls(Thresholds(*(notes[name] for name in Thresholds._fields)), tuning, **tensors)


def _choose_thresholds(examples: Examples, inverse: Tensor, tuning: Tuning) -> Thresholds:
    """Those that skip the most examples, each left out in turn, within the allowed disagreement."""
    precision = inverse.diagonal()

    def leave_out(targets: Tensor) -> Tensor:
        return targets - multiply(inverse, targets - targets.mean(0)) / precision[:, None]

    variance, unfamiliar = 1 / precision - tuning.noise, examples.unfamiliarity[:, :1]
    most_variance = float(variance.quantile(1 - tuning.novel))
    is_usual, guessed = variance <= most_variance, leave_out(unfamiliar.logit(_TINY)).sigmoid()
    is_overlooked = ((unfamiliar > UNFAMILIAR) & (guessed < UNFAMILIAR / 2)).flatten()
    confidence, classes = examples.answers.max(1)
    # A rare class weighs as much as any other, or its recall could pay for the speed.
    sizes = classes.bincount()
    costs = 1 / (sizes[classes] * sizes.count_nonzero()).clamp_max(len(classes))

    def choose(source_share: float) -> Thresholds:
        base = source_share * examples.own
        answers = base + leave_out(examples.answers - base)
        margins, order = _measure_margins(answers).where(is_usual, -1).sort(descending=True)
        is_wrong = (answers.argmax(1) != classes) | is_overlooked
        is_allowed = ((costs * is_wrong)[order].cumsum(0) <= tuning.disagreement) & (margins >= 0)
        if not len(sure := order[is_allowed]):
            return Thresholds(0.0, source_share, 0.0, most_variance, 1.0)
        wanted = confidence[sure].mean()
        power = min(_POWERS, key=lambda p: abs(_sharpen(answers[sure], p).amax(1).mean() - wanted))
        least = float(margins[len(sure) - 1])
        return Thresholds(len(sure) / len(order), source_share, least, most_variance, power)

    return max(choose(1.0), choose(0.0))


def _to_kernel(cosines: Tensor, tuning: Tuning) -> Tensor:
    return cosines.sub_(1).mul_(tuning.kernel_scale).exp_()


def _measure_margins(answers: Tensor) -> Tensor:
    top = answers.topk(2).values
    return top[:, 0] - top[:, 1]


def _sharpen(answers: Tensor, power: float) -> Tensor:
    # The floor keeps denormal numbers, which are very slow, out of the powers.
    return normalize(answers.clamp_min(1e-30 ** (1 / power)) ** power, p=1)
