"""Runs each model over each set of images once, and keeps the outputs on disk."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import click
import numpy as np
import torch
from filelock import FileLock
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from acclimate.classifiers.folders import scan_folder
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loading import Model, load_generic
from acclimate.engines.choice import choose_engine
from acclimate.engines.devices import choose_device
from acclimate.engines.encoder import Encoded, join_features
from acclimate.imaging import decode_image
from acclimate_service.cli.replay.corruptions import SEVERITY, corrupt
from benchmarks.harness import load_model

_IMAGES_A_STEP = 64
_scan_folder = cache(scan_folder)

assets_option = click.option(
    "--assets",
    envvar="ACCLIMATE_ASSETS",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Images and source models, laid out as docs/benchmarks.md describes.",
)
cache_option = click.option("--cache", type=click.Path(path_type=Path), default=".cache/features")


@dataclass(frozen=True)
class ImageSet:
    folder: str
    corruption: str = "none"
    severity: int = SEVERITY
    stride: int = 1
    """Takes one picture in this many."""
    views: int = 1
    """Crops of each picture, next to each other in the set."""
    crop_by: float = 0.0
    """The largest share of a side that a view loses at each edge."""

    @property
    def key(self) -> str:
        parts = (self.folder.replace("/", "-"), self.corruption, self.severity)
        return "_".join(map(str, (*parts, self.stride, self.views, self.crop_by)))


@dataclass(frozen=True)
class FeatureCache:
    assets: Path
    """Holds `data/<set>/<domain>/<class>/*.jpg` and `models/<timm folder>`."""
    folder: Path
    precision: str = "bf16"

    def encode(self, images: ImageSet, source: str, generics: Sequence[str]) -> Encoded:
        logits, features = self.outputs(images, source, generic=False)
        return Encoded(
            [f"{images.key}/{at}" for at in range(len(logits))],
            logits,
            normalize(features),
            join_features([self.outputs(images, name, generic=True)[0] for name in generics]),
        )

    def truth(self, images: ImageSet, source: str) -> Tensor:
        classes = _read_classes(self.assets / "data" / images.folder, self.locate(source))
        return classes[:: images.stride].repeat_interleave(images.views)

    def outputs(self, images: ImageSet, name: str, *, generic: bool) -> list[Tensor]:
        role = "generic" if generic else "source"
        path = self.folder / f"{role}_{name}_{images.key}.pt"
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                model = (load_generic if generic else load_model)(self.locate(name))
                torch.save(self._run(model, images), path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
        outputs: list[Tensor] = torch.load(path)
        return outputs

    def paths(self, images: ImageSet) -> Sequence[Path]:
        return _scan_folder(self.assets / "data" / images.folder).paths[:: images.stride]

    def view(self, images: ImageSet, position: int) -> Image.Image:
        return _view(images, position, self.paths(images)[position // images.views])

    def locate(self, name: str) -> str:
        folder = self.assets / "models" / name
        return str(folder) if folder.is_dir() else name

    def _run(self, model: Model, images: ImageSet) -> list[Tensor]:
        engine = choose_engine(model, choose_device("auto"), self.precision)
        positions = torch.arange(len(self.paths(images)) * images.views)
        steps = []
        for part in tqdm(positions.split(_IMAGES_A_STEP), f"{model.name} on {images.key}"):
            pictures = (self.view(images, position) for position in part.tolist())
            steps.append(engine.run(torch.stack(list(map(model.preprocessing.crop, pictures)))))
        return [torch.cat(outputs).cpu() for outputs in zip(*steps, strict=True)]


@cache
def _read_classes(root: Path, source: str) -> Tensor:
    return torch.tensor(scan_folder(root).class_indices(_read_labels(source)))


@cache
def _read_labels(source: str) -> Labels:
    return load_model(source).labels


def _view(images: ImageSet, position: int, path: Path) -> Image.Image:
    seed = zlib.crc32(f"{images.key}/{position}".encode())
    picture = decode_image(path)
    margins = np.random.default_rng(seed).uniform(0, images.crop_by, 4) * min(picture.size)
    left, top, right, bottom = map(int, margins)
    view = ImageOps.crop(picture, (left, top, right, bottom)).resize(picture.size)
    return corrupt(view, images.corruption, images.severity, seed)
