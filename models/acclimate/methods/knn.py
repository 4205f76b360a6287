"""The mean softmax of the nearest rows by source feature: the baseline of `robust-knn`."""

from torch import Tensor

from acclimate.methods import Method

VOTERS = 10


class Knn(Method):
    def label(self, rows: Tensor) -> Tensor:
        features = self.bank.source_features
        _, nearest = self.search(features[rows], features, VOTERS)
        return self.bank.probabilities[nearest].mean(1)
