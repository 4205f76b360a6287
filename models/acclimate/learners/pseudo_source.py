"""pSTarC's stand-in for the training data: features made up through the frozen head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from acclimate.learners.losses import diversity_loss, entropy

FEATURES_A_CLASS = 20
POSITIVES = 5

_STEPS = 50
_LEARNING_RATE = 0.01
_TOP_UP_STEPS = 150
_MOST_TOP_UPS = 5

type Head = Callable[[Tensor], Tensor]


def generation_loss(logits: Tensor) -> Tensor:
    probabilities = logits.softmax(1)
    return 0.5 * entropy(probabilities).mean() + 10 * diversity_loss(probabilities)


@dataclass(frozen=True)
class PseudoSource:
    features: Tensor
    """[rows, width], unit length"""
    scores: Tensor
    """[rows, classes], the head's softmax"""
    classes: Tensor

    @classmethod
    def generate(cls, head: Head, width: int, classes: int, device: torch.device) -> Self:
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(FEATURES_A_CLASS * classes, width, generator=generator).to(device)
        features = _optimise(noise, head, generation_loss, _STEPS)
        assigned = head(features).argmax(1)
        # The diversity term leaves some classes of a plain, wide head with too few features.
        lacking = (POSITIVES + 1 - assigned.bincount(minlength=classes)).clamp_min(0)
        if len(wanted := torch.repeat_interleave(lacking)):
            extra = torch.randn(len(wanted), width, generator=generator).to(device)
            for _ in range(_MOST_TOP_UPS):
                extra = _optimise(extra, head, partial(cross_entropy, target=wanted), _TOP_UP_STEPS)
                if head(extra).argmax(1).equal(wanted):
                    break
            features, assigned = torch.cat([features, extra]), torch.cat([assigned, wanted])
        return cls(normalize(features).half(), head(features).softmax(1).half(), assigned)

    def find_positives(self, features: Tensor, classes: Tensor) -> Tensor:
        """[batch, classes]: the summed scores of the rows ranked 2 to 6 in each sample's class."""
        rows = torch.isin(self.classes, classes).nonzero().flatten()
        cosines = normalize(features) @ self.features[rows].float().T
        cosines.masked_fill_(self.classes[rows] != classes[:, None], -torch.inf)
        return self.scores[rows[cosines.topk(POSITIVES + 1).indices[:, 1:]]].float().sum(1)


@torch.enable_grad()
def _optimise(start: Tensor, head: Head, loss: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    features = start.requires_grad_()
    optimiser = torch.optim.Adam([features], _LEARNING_RATE, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(head(features)).backward()
        optimiser.step()
    return features.detach()
