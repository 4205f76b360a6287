"""Streams that hold images of none of the model's classes."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acclimate.engines.encoder import Encoded
from benchmarks import specialist_streams, streams
from benchmarks.features import FeatureCache, ImageSet
from benchmarks.streams import Case

NO_CLASS = -1
_STRANGERS = {
    "tight": [
        ImageSet("imagenet20/val", classes=("n03445777", "n03888257")),
        ImageSet("aerial/scale1", classes=("forest", "grass")),
        ImageSet("blood/barcelona", stride=6),
        ImageSet("steel/neu", stride=10),
    ],
    "scattered": [ImageSet("flickr1k/photos", stride=10)],
}


@dataclass(frozen=True)
class WithStrangers(Case):
    share: float = 0.2
    """Of the images, those of the last set."""
    longest: int = 480

    def build(
        self, features: FeatureCache, generics: Sequence[str], seed: int
    ) -> tuple[Encoded, Tensor, Tensor]:
        known, truth, _ = Case(self.group, self.model, self.sets[:1]).build(
            features, generics, seed
        )
        strange = features.encode(self.sets[1], self.model, generics)
        if known.crops:
            strange = replace(strange, crops=features.crops(self.sets[1], self.model).unbind())
        rng, room = random.Random(seed), len(known) / max(1 - self.share, 1e-9)
        total = min(self.longest, len(strange) / self.share, room)
        sent = list(range(round(total * (1 - self.share))))
        sent += rng.sample(range(len(known), len(known) + len(strange)), int(total * self.share))
        rng.shuffle(sent)
        truth = torch.cat([truth, truth.new_full((len(strange),), NO_CLASS)])[sent]
        return Encoded.join([known, strange]).select(sent), truth, truth != NO_CLASS


def stranger_cases(share: float) -> Iterator[WithStrangers]:
    own = [*streams.OWN_DOMAINS, *((f"{s.trade}-resnet", s) for s in specialist_streams.OWN)]
    shifted = [*streams.PAIRS, *((f"{s.trade}-resnet", s) for s in specialist_streams.NINE)]
    for domain, pairs in {"own": own, "shifted": shifted}.items():
        for model, images in pairs:
            for kind, sets in _STRANGERS.items():
                for strange in (each for each in sets if each.trade != images.trade):
                    group, sent = f"{kind}, {domain} domain", [images, strange]
                    yield WithStrangers(group, model, sent, share=share)
