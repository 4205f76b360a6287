"""Learners update a stream's copy of the model. Each is in `acclimate.options.LEARNERS`."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.learners.trainer import Trainer
from acclimate.options import LEARNERS


@dataclass(frozen=True)
class Batch:
    """What one step learns from."""

    crops: Tensor
    """uint8 [batch, channels, height, width], at least two images"""
    generator: torch.Generator
    learning_rate: float
    opinion: Tensor | None = None
    """[batch, classes]: the guard's second opinion, if the guard is on."""


class Learner(ABC):
    """One instance serves one stream."""

    learning_rate = 0.0
    """Unless the stream's settings give another."""
    views = 1
    """Of each image, how many a step holds gradients for at once."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @abstractmethod
    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Learns, and returns the batch's logits and features as the paper would answer them."""

    def infer(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Answers images that are in no step."""
        return self.trainer.run(crops)

    def tensors(self) -> dict[str, Tensor]:
        """The whole state, by name. Writing to these changes the learner."""
        return self.trainer.tensors()


def find_learner(name: str) -> type[Learner]:
    learner: type[Learner] = pkgutil.resolve_name(LEARNERS[name])
    return learner
