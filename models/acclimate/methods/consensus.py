"""A second opinion from generic features, with each neighbour weighed by how near it is."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from acclimate.methods import Method

_BIAS_WINDOW = 512
_NEIGHBOURS = 20
_RIDGE = 2.0


class Consensus(Method):
    def label(self, rows: Tensor) -> Tensor:
        own = self._remove_bias()
        voted = self._vote(own)
        fitted = self._fit(voted)
        return normalize((voted * fitted)[rows].sqrt() * own[rows] ** 0.1, p=1)

    def _remove_bias(self) -> Tensor:
        newest = self.bank.last_seen.topk(min(_BIAS_WINDOW, len(self.bank))).indices
        bias = self.bank.probabilities[newest].mean(0) + 1 / len(newest)
        return normalize(self.bank.probabilities / bias, p=1)

    def _vote(self, own: Tensor) -> Tensor:
        features = self.bank.generic_features
        cosines, nearest = self.search(features, features, _NEIGHBOURS + 1)
        weights = 0.9 * ((cosines - 0.2) / 0.8).clamp_min(0) ** 3
        weights[nearest == torch.arange(len(own), device=own.device)[:, None]] = 0
        voted = own
        for _ in range(2):
            votes = embedding_bag(nearest, voted, per_sample_weights=weights, mode="sum")
            voted = normalize(votes + 0.1 * own, p=1)
        return voted

    def _fit(self, targets: Tensor) -> Tensor:
        features = self.bank.generic_features - self.bank.generic_features.mean(0)
        gram = features.T @ features
        gram.diagonal().add_(_RIDGE)
        projection = torch.linalg.solve(gram, features.T)
        for _ in range(2):
            sharp = normalize(targets**2, p=1)
            fitted = features @ (projection @ sharp) + sharp.mean(0)
            targets = normalize(fitted.clamp_min(0) + 0.001 / fitted.shape[1], p=1)
        return targets
