"""The models that are timed, and the image files that they are sent."""

import io
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from acclimate import options
from acclimate.imaging.synthetic import draw_sample
from benchmarks.features import FeatureCache, ImageSet
from benchmarks.streams import PHOTO, TRAIN, VAL

_IMAGES_BETWEEN_CHANGES = 256
_MOST_CROPPED = 0.15


class File(NamedTuple):
    content: bytes
    truth: int | None = None


@dataclass(frozen=True)
class Scene:
    model: str
    timed: ImageSet
    shifts: Sequence[str]
    earlier: ImageSet | None = None
    """For the warm-up, so that more of the others are left to be timed."""


SCENES = {
    "default": Scene(options.MODEL, VAL, ("noise", "blur"), TRAIN),
    "small": Scene("pacs_photo", PHOTO, ("blur", "noise")),
    "specialist": Scene("steel-resnet", ImageSet("steel/neu"), ("dim", "defocus")),
}


@cache
def list_files(
    features: FeatureCache | None, scene: Scene, content: str, earlier: int, timed: int
) -> list[File]:
    """`content` is steady, shifted or changing. With no `features`, the pictures are made up."""
    if not features:
        return [
            File(_save(draw_sample(seed).resize((400, 300)))) for seed in range(earlier + timed)
        ]
    shifts = {"steady": ["none"], "shifted": scene.shifts[:1], "changing": ["none", *scene.shifts]}
    truth = features.truth(scene.timed, scene.model)
    files = []
    for at, (images, position, turn) in enumerate(
        islice(_take_turns(features, scene, earlier), earlier + timed)
    ):
        shift = shifts[content][at // _IMAGES_BETWEEN_CHANGES % len(shifts[content])]
        # Once all have been sent, each comes again as another crop.
        views = replace(
            images, corruption=shift, views=turn + 1, crop_by=_MOST_CROPPED * bool(turn)
        )
        picture = features.view(views, position * (turn + 1))
        label = int(truth[position]) if images == scene.timed else None
        files.append(File(_save(picture), label))
    return files


def enlarge(files: Sequence[File], size: tuple[int, int]) -> list[File]:
    """With a sensor's grain, each is as heavy as a phone's."""
    grain = np.random.default_rng(0).integers(-6, 7, (*size[::-1], 1), np.int16)
    enlarged = []
    for content, truth in files:
        pixels = np.asarray(Image.open(io.BytesIO(content)).resize(size)) + grain
        enlarged.append(File(_save(Image.fromarray(pixels.clip(0, 255).astype(np.uint8))), truth))
    return enlarged


def _take_turns(
    features: FeatureCache, scene: Scene, earlier: int
) -> Iterator[tuple[ImageSet, int, int]]:
    """A set, a position in it, and how often that picture has come before."""

    def shuffle(images: ImageSet, turn: int) -> list[tuple[ImageSet, int, int]]:
        size = len(features.paths(images))
        return [(images, at, turn) for at in random.Random(turn).sample(range(size), size)]

    yield from shuffle(scene.earlier, 0)[:earlier] if scene.earlier else ()
    for turn in count():
        yield from shuffle(scene.timed, turn)


def _save(picture: Image.Image) -> bytes:
    picture.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
