"""The product's renormaliser, with its outputs kept on disk, so that many setups can share them."""

import hashlib
from functools import cache

import torch
from torch import Tensor

from acclimate.classifiers.loading import SourceModel
from acclimate.engines.devices import choose_device, has_bf16
from acclimate.engines.renormaliser import Renormaliser, can_renormalise
from benchmarks.features import FeatureCache


class CachedRenormaliser(Renormaliser):
    def __init__(self, features: FeatureCache, source: SourceModel) -> None:
        device = choose_device("cpu")
        super().__init__(source, device, bf16=has_bf16(device))
        self._features, self._fingerprint = features, source.fingerprint
        self.images = 0
        """All that it has been asked about."""

    def run(
        self, crops: Tensor, counted: Tensor, moments: Tensor | None, weight: float
    ) -> tuple[Tensor, Tensor]:
        self.images += len(crops)
        digest, run = hashlib.sha256(repr((self._fingerprint, weight)).encode()), super().run
        for each in (crops, counted, torch.empty(0) if moments is None else moments):
            digest.update(each.contiguous().numpy().data)
        logits, moments = self._features.recall(
            f"renormalised/{digest.hexdigest()}", lambda: list(run(crops, counted, moments, weight))
        )
        return logits, moments


@cache
def find_renormaliser(features: FeatureCache, model: str) -> CachedRenormaliser | None:
    source = features.load(model)
    return CachedRenormaliser(features, source) if can_renormalise(source) else None
