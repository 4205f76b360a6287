"""Tejero-de-Pablos et al., "Robust Nearest Neighbors for Source-Free Domain Adaptation under
Class Distribution Shift", ECCV 2024: neighbours on which two feature spaces agree.
"""

import torch
from torch import Tensor

from acclimate.methods.knn import VOTERS, Knn

CANDIDATES = 100


class RobustKnn(Knn, needs_source_features=True):
    def find_voters(self, rows: Tensor) -> Tensor:
        source, generic = self.bank.source_features, self.bank.generic_features
        _, by_source = self.search(source[rows], source, CANDIDATES)
        _, by_generic = self.search(generic[rows], generic, CANDIDATES)
        return choose_voters(by_source, by_generic, VOTERS)


def choose_voters(by_source: Tensor, by_generic: Tensor, k: int) -> Tensor:
    """Equations 3 to 5. Two [batch, K] lists, nearest first, to [batch, min(k, K)]."""
    shared = (by_generic[:, :, None] == by_source[:, None, :]).any(2)
    # The shared rows come first; the nearest by source fill up, repeats and all.
    candidates = torch.cat([by_generic, by_source], dim=1)
    passed_over = torch.cat([~shared, torch.zeros_like(shared)], dim=1)
    order = passed_over.byte().argsort(dim=1, stable=True)
    return candidates.gather(1, order[:, : min(k, by_source.shape[1])])
