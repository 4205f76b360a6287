"""Boudiaf et al., "Parameter-free Online Test-time Adaptation", CVPR 2022: Laplacian smoothing
of the outputs over one batch's neighbours. It remembers nothing between batches.
"""

import torch
from torch import Tensor

from acclimate.methods import Method

_NEIGHBOURS = 5
_MOST_STEPS = 100
_SETTLED = 1e-6


class Lame(Method, needs_source_features=True):
    def predict(self, rows: Tensor) -> Tensor:
        own, links = self.bank.logits[rows], self._link(rows)
        answers = own.softmax(1)
        for _ in range(_MOST_STEPS):
            previous, answers = answers, (own + links @ answers).softmax(1)
            if (answers - previous).abs().max() < _SETTLED:
                break
        return answers

    def explain(self, rows: Tensor) -> Tensor:
        say = self.bank.logits.new_zeros(len(rows), len(self.bank))
        return say.index_add_(1, rows, self._link(rows))

    def _link(self, rows: Tensor) -> Tensor:
        """[batch, batch]: the symmetric k-nearest-neighbour affinity, by source feature."""
        features = self.bank.source_features[rows]
        _, nearest = self.search(features, features, _NEIGHBOURS + 1)
        links = torch.zeros(len(rows), len(rows), device=rows.device).scatter_(1, nearest, 1.0)
        return (links + links.T).fill_diagonal_(0) / 2
