"""A linear probe: ridge regression from the reference's generic features to its labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from acclimate.bank.geometry import measure_margin, multiply
from acclimate.bank.reference import Reference

LEAST_SHIFT = 0.2
"""The distance from the reference, in units of its spread, that counts as a shift."""
_PENALTY = 2.0
_TEMPERATURES = torch.logspace(-1.5, 0, 31).tolist()
_LABEL_SMOOTHING = 0.02
_fitted: WeakKeyDictionary[Reference, Probe] = WeakKeyDictionary()


@dataclass(frozen=True)
class Probe:
    """Every class weighs the same in it, however many images it has."""

    classes: Tensor
    """Those of the reference. The probe's logits are for these alone."""
    centre: Tensor
    weights: Tensor
    """[width, classes]"""
    class_span: Tensor
    """[classes - 1, width], orthonormal: the directions in which a class mix moves the mean."""
    variance: float
    """The mean squared distance of a reference image from their mean."""
    mean_error: float
    """The expected squared error of `centre`, as a share of `variance`."""
    source_margin: float | None
    """The source's, on the reference."""
    error: float
    """The share of the reference that it gets wrong, each image being left out in turn."""

    @classmethod
    def find(cls, reference: Reference | None) -> Probe | None:
        """None unless there are two classes to tell apart."""
        if reference and reference not in _fitted and len(reference.label.unique()) > 1:
            _fitted[reference] = cls._fit(reference)
        return _fitted.get(reference) if reference else None

    @cached_property
    def checksum(self) -> float:
        """Differs with the reference's images, and with their labels."""
        return float(self.weights.abs().sum(0) @ (1.0 + self.classes))

    def restrict(self, classes: Tensor) -> Probe | None:
        """For these classes alone, in rising order and numbered from 0."""
        kept = torch.isin(self.classes, classes)
        if kept.sum() < 2:
            return None
        renumbered = torch.searchsorted(classes, self.classes[kept])
        return replace(self, classes=renumbered, weights=self.weights[:, kept])

    def predict(self, features: Tensor) -> Tensor:
        return (features - self.centre) @ self.weights

    def measure_shift(
        self, features: Tensor, mean_error: float | None = None
    ) -> tuple[float, float]:
        """How far the images' mean is from the reference's, in units of the reference's spread:
        along the class means, and across them. No class mix can cause the second.
        `mean_error` is the reference's for the images' own mix, where that is known.
        """
        gap = features.mean(0) - self.centre
        along = float((self.class_span @ gap).square().sum())
        error = self.mean_error if mean_error is None else mean_error
        chance = float(features.var(0).sum()) / len(features) + error * self.variance
        across = max(0.0, float(gap.square().sum()) - along - chance)
        return (along / self.variance) ** 0.5, (across / self.variance) ** 0.5

    @classmethod
    def _fit(cls, reference: Reference) -> Self:
        features = reference.generic_features
        classes, truth, sizes = reference.label.unique(return_inverse=True, return_counts=True)
        members = one_hot(truth).float()
        means = (members / sizes).T @ features
        centre, variance = means.mean(0), max(float(features.var(0).sum()), 1e-12)
        shares = 1 / (len(classes) * sizes[truth, None])
        root = (len(features) * shares).sqrt()
        inputs = (features - centre) * root / variance**0.5
        targets = (members - 1 / len(classes)) * root
        gram = multiply(inputs.T, inputs)
        gram.diagonal().add_(_PENALTY)
        solved = multiply(torch.cholesky_inverse(torch.linalg.cholesky(gram)), inputs.T)
        weights, leverage = solved @ targets, (inputs * solved.T).sum(1, keepdim=True)
        # Calibrated on leave-one-out predictions, so a poor or tiny reference has little say.
        held_out = (targets - (targets - inputs @ weights) / (1 - leverage)) / root

        def measure_loss(temperature: float) -> float:
            logits = held_out / temperature
            each = cross_entropy(logits, truth, reduction="none", label_smoothing=_LABEL_SMOOTHING)
            return float(each @ shares[:, 0])

        return cls(
            classes,
            centre,
            weights / (variance**0.5 * min(_TEMPERATURES, key=measure_loss)),
            torch.linalg.svd(means - centre, full_matrices=False).Vh[: len(classes) - 1],
            variance,
            float(shares.square().sum()),
            None if reference.logits is None else measure_margin(reference.logits[:, classes]),
            float((held_out.argmax(1) != truth).float() @ shares[:, 0]),
        )
