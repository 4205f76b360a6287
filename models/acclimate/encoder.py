"""From images to what the methods work on: the source's answer, and features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.engine import Engine
from acclimate.images import ImageInput, decode_image, identify_image
from acclimate.loading import Model, SourceModel
from acclimate.preprocessing import Preprocessing


@dataclass(frozen=True)
class PreparedImage:
    id: str
    crops: dict[Preprocessing, Tensor]


@dataclass(frozen=True)
class Encoded:
    ids: Sequence[str]
    logits: Tensor
    """[batch, classes]"""
    source_features: Tensor
    """[batch, width], unit length"""
    generic_features: Tensor
    """[batch, width], unit length"""

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, positions: Sequence[int]) -> Self:
        index = list(positions)
        return type(self)(
            [self.ids[at] for at in index],
            self.logits[index],
            self.source_features[index],
            self.generic_features[index],
        )


def join_features(features: Sequence[Tensor]) -> Tensor:
    """Several extractors' [batch, width] as one, whose cosine is the mean of theirs."""
    return normalize(torch.cat([normalize(part) for part in features], dim=1))


class Encoder:
    def __init__(
        self, source: SourceModel, generics: Sequence[Model], device: torch.device, precision: str
    ) -> None:
        self.source = source
        self.generics = tuple(generics)
        self.device = device
        self.precision = precision
        models = (source, *generics)
        self._engines = [
            (model.preprocessing, Engine(model, device, precision)) for model in models
        ]
        self._preprocessings = {model.preprocessing for model in models}
        # With twice the pixels needed, a reduced decode is as good as a full one.
        self._min_side = 2 * max(each.scaled_side for each in self._preprocessings)

    def prepare(self, image: ImageInput) -> PreparedImage:
        """Decodes once and crops for each model. Any thread may call this."""
        picture = decode_image(image, min_side=self._min_side)
        crops = {each: each.crop(picture) for each in self._preprocessings}
        return PreparedImage(identify_image(picture), crops)

    def encode(self, images: Sequence[PreparedImage]) -> Encoded:
        (logits, source_features), *generics = (
            engine.run(torch.stack([image.crops[preprocessing] for image in images]))
            for preprocessing, engine in self._engines
        )
        return Encoded(
            [image.id for image in images],
            logits,
            normalize(source_features),
            join_features([features for (features,) in generics]),
        )
