"""The mean softmax of the nearest rows by source feature: the baseline of `robust-knn`."""

from torch import Tensor

from acclimate.methods import Method

VOTERS = 10


class Knn(Method, needs_source_features=True):
    def predict(self, rows: Tensor) -> Tensor:
        bank, voters = self.bank, self.find_voters(rows)
        votes = bank.apply_labels(voters, bank.logits[voters].softmax(-1))
        return bank.apply_labels(rows, votes.mean(1))

    def explain(self, rows: Tensor) -> Tensor:
        voters = self.find_voters(rows)
        say = self.bank.logits.new_zeros(len(rows), len(self.bank))
        return say.scatter_add_(1, voters, say.new_ones(voters.shape))

    def find_voters(self, rows: Tensor) -> Tensor:
        features = self.bank.source_features
        return self.search(features[rows], features, VOTERS)[1]
