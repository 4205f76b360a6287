"""A model of which only the outputs can be had: it gives no features, and cannot be trained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.classifiers.loaded import LoadedModel, Origin
from acclimate.classifiers.networks import PlainClassifier
from acclimate.errors import ModelError
from acclimate.imaging.preprocessing import Preprocessing


class BlackBox(nn.Module):
    """Takes [batch, channels, height, width], whatever layout and batch size the model has."""

    runtime: str
    largest_batch: int | None = None

    def __init__(
        self, digest: bytes, shape: Sequence[object] = (None,) * 4, *, takes_bytes: bool = False
    ) -> None:
        """`digest` stands for the weights. A side of `shape` that is no positive int is free."""
        super().__init__()
        self.digest = nn.Buffer(torch.tensor(list(digest), dtype=torch.uint8))
        self.takes_bytes = takes_bytes
        """Such a model normalises the pixels itself."""
        self.fixed_batch, *sides = (s if isinstance(s, int) and s > 0 else None for s in shape)
        self._is_channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
        self.channels, *self.size = [sides[2], *sides[:2]] if self._is_channels_last else sides

    def run(self, images: Tensor) -> Any:
        """One batch, in the model's own layout, to its scores: a tensor, an array or lists."""
        raise NotImplementedError

    def open(self, device: torch.device, threads: int) -> int | None:
        """Gets ready to serve. Returns how many images each of several threads should take, or
        None if one thread should take them all.
        """
        return None

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self._is_channels_last else images
        images = images.byte() if self.takes_bytes else images
        outputs = []
        for part in images.split(self.fixed_batch or self.largest_batch or len(images)):
            padded = part[torch.arange(size := self.fixed_batch or len(part)) % len(part)]
            outputs.append(read_scores(self.run(padded), size)[: len(part)])
        return torch.cat(outputs)

    def describe(self, origin: Origin, weights: str) -> LoadedModel:
        """With no more of its preprocessing than its input shows."""
        assumed, channels = Preprocessing(), self.channels or 3
        mean, std = assumed.mean[:channels], assumed.std[:channels]
        height, width = (side or 224 for side in self.size)
        return LoadedModel(
            origin,
            PlainClassifier(self),
            replace(assumed, size=(height, width), mean=mean, std=std),
            weights,
            stated=["size"] * all(self.size) + ["mean", "std"] * self.takes_bytes,
        )


def read_scores(outputs: Any, images: int) -> Tensor:
    """To float32 [images, classes]. A model may squeeze a batch of one, or a single score."""
    if isinstance(outputs, tuple) and len(outputs) == 1:
        (outputs,) = outputs
    try:
        scores = torch.asarray(outputs, device="cpu", copy=True, requires_grad=False).float()
    except TypeError, ValueError, RuntimeError:
        raise ModelError(
            f"The model must return one array of scores, and gave a {type(outputs).__name__}."
        ) from None
    if images > 1 and scores.shape[:1] != (images,):
        raise ModelError(f"The model gave the shape {list(scores.shape)} for {images} images.")
    return scores.reshape(images, -1)
