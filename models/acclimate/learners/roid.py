"""Marsden et al., "Universal Test-time Adaptation through Weight Ensembling, Diversity
Weighting, and Prior Correction", WACV 2024. It trains what Tent trains.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from acclimate.imaging.augment import Augmentation
from acclimate.learners import Batch
from acclimate.learners.losses import entropy
from acclimate.learners.tent import Tent
from acclimate.learners.trainer import Trainer

_TEMPERATURE = 1 / 3
_TENDENCY_MOMENTUM = 0.9
_PULL_TO_SOURCE = 0.01
_augment = Augmentation(smallest_area=0.8, jitter=0.3, hue=0.06, grey_share=0, blur_share=0)


class Roid(Tent):
    views = 2

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        classes = len(trainer.source.labels)
        self._tendency = torch.full([classes], 1 / classes, device=trainer.device)
        self._at_source = [parameter.detach().clone() for parameter in self.parameters]

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits, features = self.trainer.run(batch.crops, training=True)
            self.trainer.descend(self._measure_loss(logits, batch), batch.learning_rate)
        for parameter, at_source in zip(self.parameters, self._at_source, strict=True):
            parameter.lerp_(at_source, _PULL_TO_SOURCE)
        self._tendency.lerp_(logits.softmax(1).mean(0), 1 - _TENDENCY_MOMENTUM)
        return correct_prior(logits.detach()), features.detach()

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"tendency": self._tendency}

    def _measure_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        weights = weigh_samples(logits.detach().softmax(1), self._tendency)
        loss = weights @ soft_likelihood_ratio(logits.softmax(1))
        if (kept := weights > 0).sum() > 1:
            views = _augment(batch.crops[kept], batch.generator)
            # The views must not replace the statistics of the real images.
            self.trainer.set_statistics_momentum(0)
            other, _ = self.trainer.run(views, training=True)
            self.trainer.set_statistics_momentum(1)
            loss = loss + weights[kept] @ symmetric_cross_entropy(logits[kept], other)
        return loss / len(logits)


def weigh_samples(probabilities: Tensor, tendency: Tensor) -> Tensor:
    """Certain samples that differ from the model's recent tendency weigh most."""
    diversity = _to_unit_range(1 - cosine_similarity(probabilities, tendency[None]))
    certainty = _to_unit_range(-entropy(probabilities))
    return (diversity * certainty / _TEMPERATURE).exp() * (diversity >= diversity.mean())


def soft_likelihood_ratio(probabilities: Tensor) -> Tensor:
    clipped = probabilities.clamp_max(0.99)
    return -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)


def symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    both = first.softmax(1) * second.log_softmax(1) + second.softmax(1) * first.log_softmax(1)
    return -both.sum(1) / 2


def correct_prior(logits: Tensor) -> Tensor:
    """The authors multiply the logits by the smoothed prior. Here its mean is 1, not its sum: the
    classes are the same, and confidences do not flatten with the number of classes.
    """
    prior = logits.softmax(1).mean(0)
    smoothed = prior + 1 / min(logits.shape) / prior.max()
    return logits * smoothed / smoothed.mean()


def _to_unit_range(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)
