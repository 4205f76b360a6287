"""Sreenivas et al., "pSTarC: Pseudo Source Guided Target Clustering for Fully Test-Time
Adaptation", WACV 2024. The backbone trains, the head is frozen, and the answer follows the step.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from acclimate.imaging.augment import Augmentation
from acclimate.learners import Batch, Learner
from acclimate.learners.losses import entropy
from acclimate.learners.pseudo_source import POSITIVES, PseudoSource
from acclimate.learners.trainer import Trainer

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

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        head = {parameter for layer in trainer.network.heads() for parameter in layer.parameters()}
        backbone = [each for each in trainer.network.parameters() if each not in head]
        trainer.create_optimiser(backbone)

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits, features = self.trainer.run(batch.crops, training=True)
            strong, _ = self.trainer.run(_augment(batch.crops, batch.generator), training=True)
            self.trainer.descend(
                self.measure_loss(logits, strong, features.detach(), batch), batch.learning_rate
            )
        return self.infer(batch.crops)

    def measure_loss(
        self, logits: Tensor, strong: Tensor, features: Tensor, batch: Batch
    ) -> Tensor:
        plain = logits.softmax(1)
        positives = self.find_positives(plain.detach(), features, batch)
        return (
            consistency(plain, strong.softmax(1)) + attraction(plain, positives) + dispersion(plain)
        )

    @torch.no_grad()
    def find_positives(self, plain: Tensor, features: Tensor, batch: Batch) -> Tensor:
        """A confident sample takes its pseudo-source neighbours; any other, its own prediction."""
        source = self.trainer.source.network
        if source not in _pseudo_sources:
            _pseudo_sources[source] = PseudoSource.generate(
                self.trainer.classify, features.shape[1], plain.shape[1], plain.device
            )
        found = _pseudo_sources[source].find_positives(features, plain.argmax(1))
        doubt = entropy(plain)
        return found.where((doubt < doubt.mean())[:, None], POSITIVES * plain)
