"""Ridge regression from generic features to classes, which later rows can join without a refit."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from acclimate.bank.geometry import multiply

# Wider features are projected down, since a fit costs the square of the width.
_WIDEST = 768


@dataclass(frozen=True)
class Ridge:
    centre: Tensor
    scale: Tensor
    inverse: Tensor
    """[width, width]: of the inputs' Gram matrix plus the penalty."""

    @classmethod
    def prepare(cls, features: Tensor, penalty: float) -> tuple[Self, Tensor]:
        """Returns the inputs too: centred and of unit mean length, whatever the extractor."""
        centre = features.mean(0)
        inputs = _narrow(features - centre)
        scale = inputs.square().sum(1).mean().clamp_min(1e-12).rsqrt()
        inputs *= scale
        gram = multiply(inputs.T, inputs)
        gram.diagonal().add_(penalty * (len(features) / 400) ** 0.25)
        return cls(centre, scale, torch.cholesky_inverse(torch.linalg.cholesky(gram))), inputs

    def embed(self, features: Tensor) -> Tensor:
        return _narrow(features - self.centre) * self.scale

    def solve(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [width, classes] and intercept [classes]."""
        return multiply(self.inverse, multiply(inputs.T, targets)), targets.mean(0)

    def influence(self, inputs: Tensor, others: Tensor) -> Tensor:
        """[inputs, others]: the weight of each other row's target in each row's fitted value."""
        return inputs @ self.inverse @ others.T

    def gain(self, inputs: Tensor, is_new: Tensor) -> Tensor:
        """[rows, rows]: how the residuals of rows that the fit lacks move every fitted value.

        By Woodbury's identity, this equals a refit with those rows and the same intercept.
        """
        to_new = self.influence(inputs, inputs) * is_new
        among_new = to_new * is_new[:, None] + torch.eye(len(inputs), device=inputs.device)
        gain: Tensor = torch.linalg.solve(among_new, to_new.T).T
        return gain


def _narrow(features: Tensor) -> Tensor:
    width = features.shape[1]
    return features if width <= _WIDEST else features @ _projection(width, features.device)


@cache
def _projection(width: int, device: torch.device) -> Tensor:
    directions = torch.randn(width, _WIDEST, generator=torch.Generator().manual_seed(0))
    orthonormal: Tensor = torch.linalg.qr(directions).Q
    return orthonormal.to(device)
