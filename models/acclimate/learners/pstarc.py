"""Sreenivas et al., "pSTarC: Pseudo Source Guided Target Clustering for Fully Test-Time
Adaptation", WACV 2024. The backbone trains, the head is frozen, and the answer follows the step.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from acclimate.augment import Augmentation
from acclimate.learners import Learner, Lesson
from acclimate.learners.pseudo_source import POSITIVES, PseudoSource
from acclimate.losses import entropy
from acclimate.trainee import Trainee

_augment = Augmentation()
# It follows from the frozen head alone, so a model's streams share one.
_pseudo_sources = WeakKeyDictionary[nn.Module, PseudoSource]()


def consistency(plain: Tensor, strong: Tensor) -> Tensor:
    return -(plain * strong).sum(1).mean()


def attraction(plain: Tensor, positives: Tensor) -> Tensor:
    """`positives` is the sum of each sample's five."""
    return -(plain * positives).sum(1).mean()


def dispersion(plain: Tensor) -> Tensor:
    return (plain * (plain.sum(0) - plain)).sum(1).mean()


class Pstarc(Learner):
    learning_rate = 5e-4

    def __init__(self, trainee: Trainee) -> None:
        super().__init__(trainee)
        head = {parameter for layer in trainee.network.heads() for parameter in layer.parameters()}
        backbone = [each for each in trainee.network.parameters() if each not in head]
        trainee.create_optimiser(backbone)

    def step(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits, features = self.trainee.run(lesson.crops, training=True)
            strong, _ = self.trainee.run(_augment(lesson.crops, lesson.generator), training=True)
            self.trainee.descend(
                self.measure_loss(logits, strong, features.detach(), lesson), lesson.learning_rate
            )
        return self.infer(lesson.crops)

    def measure_loss(
        self, logits: Tensor, strong: Tensor, features: Tensor, lesson: Lesson
    ) -> Tensor:
        plain = logits.softmax(1)
        positives = self.find_positives(plain.detach(), features, lesson)
        return (
            consistency(plain, strong.softmax(1)) + attraction(plain, positives) + dispersion(plain)
        )

    @torch.no_grad()
    def find_positives(self, plain: Tensor, features: Tensor, lesson: Lesson) -> Tensor:
        """A confident sample takes its pseudo-source neighbours; any other, its own prediction."""
        source = self.trainee.source.network
        if source not in _pseudo_sources:
            _pseudo_sources[source] = PseudoSource.generate(
                self.trainee.classify, features.shape[1], plain.shape[1], plain.device
            )
        found = _pseudo_sources[source].find_positives(features, plain.argmax(1))
        doubt = entropy(plain)
        return found.where((doubt < doubt.mean())[:, None], POSITIVES * plain)
