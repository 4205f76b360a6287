"""Sreenivas et al., "pSTarC: Pseudo Source Guided Target Clustering for Fully Test-Time
Adaptation", WACV 2024. The backbone trains, the head is frozen, and the answer follows the step.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from acclimate.imaging.augment import Augmentation
from acclimate.learners import Batch, Learner
from acclimate.learners.losses import entropy
from acclimate.learners.pseudo_source import POSITIVES, PseudoSource
from acclimate.learners.trainer import Trainer

_STATISTICS_IMAGES = 128
# A relative step does not shrink with the gradient, so the rate falls instead.
_IMAGES_TO_SLOW, _SLOWEST = 256, 0.25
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
    """The losses are the paper's. docs/learners.md says why the step is not."""

    learning_rate, views = 1e-3, 2

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        head = {parameter for layer in trainer.network.heads() for parameter in layer.parameters()}
        backbone = [each for each in trainer.network.parameters() if each not in head]
        trainer.create_optimiser(backbone)
        trainer.freeze_first_layers()
        self._images = torch.zeros((), dtype=torch.long)

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        trainer, seen, count = self.trainer, int(self._images), len(batch.crops)
        rate = batch.learning_rate * max(_SLOWEST, (1 + seen / _IMAGES_TO_SLOW) ** -0.5)
        with torch.enable_grad():
            trainer.set_statistics_momentum(
                count / max(count, min(seen + count, _STATISTICS_IMAGES))
            )
            logits, features = trainer.run(batch.crops, training=True)
            # Or the answers would be normalised as if half of the images were distorted.
            trainer.set_statistics_momentum(0)
            strong, _ = trainer.run(_augment(batch.crops, batch.generator), training=True)
            loss = self.measure_loss(logits, strong, features.detach())
            if batch.opinion is not None:
                # It weighs as much as the attraction.
                loss += POSITIVES * cross_entropy(logits, batch.opinion.to(logits.device))
            trainer.descend(loss, rate, relative=True)
        self._images += count
        return self.infer(batch.crops)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"images": self._images}

    def measure_loss(self, logits: Tensor, strong: Tensor, features: Tensor) -> Tensor:
        plain = logits.softmax(1)
        positives = self.find_positives(plain.detach(), features)
        # The paper's two weights, 1 for 126 classes and 0.1 for 12, are about classes per image.
        weight = min(1, plain.shape[1] / len(plain))
        pulls = consistency(plain, strong.softmax(1)) + attraction(plain, positives)
        return pulls + weight * dispersion(plain)

    @torch.no_grad()
    def find_positives(self, plain: Tensor, features: Tensor) -> Tensor:
        """A confident sample takes its pseudo-source neighbours; any other, its own prediction."""
        source = self.trainer.source.network
        if source not in _pseudo_sources:
            _pseudo_sources[source] = PseudoSource.generate(
                self.trainer.classify, features.shape[1], plain.shape[1], plain.device
            )
        found = _pseudo_sources[source].find_positives(features, plain.argmax(1))
        doubt = entropy(plain)
        return found.where((doubt < doubt.mean())[:, None], POSITIVES * plain)
