"""From images to what the methods work on: the source's answer, and features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.classifiers.external import read_given_scores
from acclimate.classifiers.loading import Model, SourceModel
from acclimate.engines.runner import PreparedImage, Runner
from acclimate.errors import ScoresError
from acclimate.options import ModelOptions, check_image_names

if TYPE_CHECKING:
    from acclimate.classifiers.remote import RemoteModel


@dataclass(frozen=True)
class Metadata:
    """What a caller sends beside its images: one item for each, not yet checked."""

    names: Any = None
    logits: Any = None
    probabilities: Any = None


@dataclass(frozen=True)
class Encoded:
    ids: Sequence[str]
    logits: Tensor
    """[batch, classes]"""
    source_features: Tensor
    """[batch, width], unit length"""
    generic_features: Tensor
    """[batch, width], unit length; or 0 for an image that no extractor has seen"""
    crops: Sequence[Tensor] = ()
    """The source model's input, which a learner needs."""
    scores: Tensor | None = None
    """[batch, classes]: the source's own confidences, where they are not the logits' softmax."""
    images: Sequence[PreparedImage] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> list[str | None]:
        return [image.name for image in self.images] or [None] * len(self)

    @property
    def is_exact(self) -> bool:
        return all(image.is_exact for image in self.images)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            [id_ for each in parts for id_ in each.ids],
            torch.cat([each.logits for each in parts]),
            torch.cat([each.source_features for each in parts]),
            torch.cat([each.generic_features for each in parts]),
            [crop for each in parts for crop in each.crops],
            torch.cat(scores)
            if (scores := [p.scores for p in parts if p.scores is not None])
            else None,
            [image for each in parts for image in each.images],
        )

    def select(self, positions: Sequence[int]) -> Self:
        index = list(positions)
        # A list as an index is uploaded, and the upload waits for the device.
        is_run = index and index == list(range(index[0], index[-1] + 1))
        rows = slice(index[0], index[-1] + 1) if is_run else index
        return type(self)(
            [self.ids[at] for at in index],
            self.logits[rows],
            self.source_features[rows],
            self.generic_features[rows],
            [self.crops[at] for at in index] if self.crops else (),
            None if self.scores is None else self.scores[rows],
            [self.images[at] for at in index] if self.images else (),
        )


def join_features(features: Sequence[Tensor]) -> Tensor:
    """Several extractors' [batch, width] as one, whose cosine is the mean of theirs."""
    return normalize(torch.cat([normalize(part) for part in features], dim=1))


class Encoder(Runner):
    def __init__(
        self,
        source: SourceModel,
        generics: Sequence[Model],
        device: torch.device,
        options: ModelOptions,
        bank_device: torch.device | None = None,
    ) -> None:
        super().__init__([source, *generics], device, options)
        self.source = source
        self.generics = tuple(generics)
        self.bank_device = bank_device or device
        self._generic_width = 0

    def stand_in(self, images: int) -> Metadata:
        """For images of our own, of which an external model has said nothing."""
        is_external = self.source.origin == "external"
        return Metadata(
            logits=torch.zeros(images, len(self.source.labels)) if is_external else None
        )

    def attach(self, images: Sequence[PreparedImage], given: Metadata) -> Sequence[PreparedImage]:
        """Adds their names, and the outputs of a model that runs elsewhere. This may wait for the
        model's server, and holds no lock.
        """
        if given.names is not None:
            names = check_image_names(given.names, len(images))
            images = [replace(each, name=name) for each, name in zip(images, names, strict=True)]
        if self.source.origin == "external":
            shape = len(images), len(self.source.labels)
            return _add_outputs(
                images, read_given_scores(given.logits, given.probabilities, *shape)
            )
        if given.logits is not None or given.probabilities is not None:
            raise ScoresError("Scores go with --model external, and this model gives its own.")
        return self._ask_server(images)

    @torch.no_grad()
    def _ask_server(self, images: Sequence[PreparedImage]) -> Sequence[PreparedImage]:
        if self.source.origin != "remote" or all(each.outputs is not None for each in images):
            return images
        model = cast("RemoteModel", self.source.black_box)
        if model.takes_files:
            outputs = model.score_files([image.file or b"" for image in images])
        else:
            crops = torch.stack([image.crops[self.source.preprocessing] for image in images])
            outputs = self.engines[0].run(crops)[0].cpu()
        model.check_scores(outputs, self.source.width)
        return _add_outputs(images, outputs)

    @torch.no_grad()
    def encode(self, images: Sequence[PreparedImage], *, lazy: bool = False) -> Encoded:
        """With `lazy`, only the source runs, and the rest is left for `extract`."""
        models = range(1) if lazy and self._generic_width else None
        crops, ((outputs, features), *generics) = self.run(
            images := self._ask_server(images), models
        )
        outputs, features, *found = self._fetch(
            [outputs, features, *(each[0] for each in generics)]
        )
        generic = (
            join_features(found) if found else features.new_zeros(len(images), self._generic_width)
        )
        reading, self._generic_width = self.source.outputs, generic.shape[1]
        return Encoded(
            [image.id for image in images],
            reading.read_logits(outputs),
            normalize(features),
            generic,
            crops.unbind(),
            None if reading.kind == "logits" else reading.read_scores(outputs),
            images,
        )

    @torch.no_grad()
    def extract(self, batch: Encoded, positions: Sequence[int]) -> Encoded:
        """Runs the extractors on those of these images that they have not seen."""
        is_seen = batch.generic_features.any(1).tolist() if batch.images and positions else []
        if not (unseen := [at for at in positions if is_seen and not is_seen[at]]):
            return batch
        _, generics = self.run([batch.images[at] for at in unseen], range(1, len(self.models)))
        features = batch.generic_features.clone()
        features[unseen] = join_features(self._fetch([each[0] for each in generics]))
        return replace(batch, generic_features=features)

    def _fetch(self, outputs: list[Tensor]) -> list[Tensor]:
        """To the banks' device in one copy, since each copy waits for the GPU."""
        if self.bank_device == self.device:
            return outputs
        widths = [each.shape[1] for each in outputs]
        return list(torch.cat(outputs, 1).to(self.bank_device).split(widths, 1))

    def encode_exactly(self, batch: Encoded) -> Encoded:
        """Again, for the source's own answers: from fp32, on a full decoding."""
        return self.encode(list(map(self.prepare_exactly, batch.images)))


def _add_outputs(images: Sequence[PreparedImage], outputs: Tensor) -> list[PreparedImage]:
    return [replace(image, outputs=row) for image, row in zip(images, outputs, strict=True)]
