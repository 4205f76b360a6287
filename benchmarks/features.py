"""Runs each model over each set of images once, and keeps the outputs on disk."""

import zlib
from collections.abc import Callable, Sequence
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
from acclimate.classifiers.loading import Model, SourceModel, load_generic
from acclimate.engines.choice import choose_engine
from acclimate.engines.devices import choose_device
from acclimate.engines.encoder import Encoded, join_features
from acclimate.imaging import decode_image
from acclimate_service.cli.replay.corruptions import SEVERITY, corrupt
from benchmarks.camera_faults import FAULTS, apply_fault
from benchmarks.harness import load_model
from benchmarks.specialist_sources import TRAINING_SETS, train_source

_IMAGES_A_STEP = 64
_load_model = cache(load_model)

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
    classes: tuple[str, ...] = ()
    """Takes only the pictures of these."""

    @property
    def trade(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def key(self) -> str:
        parts = (self.folder.replace("/", "-"), self.corruption, self.severity)
        return "_".join(map(str, (*parts, self.stride, self.views, self.crop_by, *self.classes)))


@dataclass(frozen=True)
class FeatureCache:
    assets: Path
    """Holds `data/<set>/<domain>/<class>/*.jpg` and `models/<timm folder>`."""
    folder: Path
    precision: str = "auto"

    def encode(self, images: ImageSet, source: str, generics: Sequence[str]) -> Encoded:
        logits, features = self.outputs(images, source, generic=False)
        return Encoded(
            [f"{images.key}/{at}" for at in range(len(logits))],
            logits,
            normalize(features),
            join_features([self.outputs(images, name, generic=True)[0] for name in generics]),
        )

    def truth(self, images: ImageSet, source: str) -> Tensor:
        find = cache(self.load(source).labels.index)
        classes = torch.tensor([find(path.parent.name) for path in self.paths(images)])
        return classes.repeat_interleave(images.views)

    def crops(self, images: ImageSet, source: str) -> Tensor:
        """uint8 [images, channels, height, width]: the source's input."""
        preprocessing = self.load(source).preprocessing

        def crop_all() -> list[Tensor]:
            positions = range(len(self.paths(images)) * images.views)
            return [torch.stack([preprocessing.crop(self.view(images, at)) for at in positions])]

        recipe = zlib.crc32(repr(preprocessing).encode())
        return self.recall(f"crops_{recipe}_{images.key}", crop_all)[0]

    def outputs(self, images: ImageSet, name: str, *, generic: bool) -> list[Tensor]:
        role, load = ("generic", load_generic) if generic else ("source", _load_model)
        return self.recall(
            f"{role}_{name}_{images.key}", lambda: self._run(load(self.locate(name)), images)
        )

    def paths(self, images: ImageSet) -> Sequence[Path]:
        return _list_paths(self.assets / "data" / images.folder, images.classes)[:: images.stride]

    def view(self, images: ImageSet, position: int) -> Image.Image:
        return _view(images, position, self.paths(images)[position // images.views])

    def load(self, source: str) -> SourceModel:
        return _load_model(self.locate(source))

    def locate(self, name: str) -> str:
        folder = self.assets / "models" / name
        if name.partition("-")[0] in TRAINING_SETS:
            (folder := self.folder / "models" / name).parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.is_dir():
                    train_source(name, self.assets / "data", folder)
        return str(folder) if folder.is_dir() else name

    def recall(self, name: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        (path := self.folder / f"{name}.pt").parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                torch.save(compute(), path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
        tensors: list[Tensor] = torch.load(path, mmap=True)
        return tensors

    def _run(self, model: Model, images: ImageSet) -> list[Tensor]:
        engine = choose_engine(model, choose_device("auto"), self.precision)
        positions = torch.arange(len(self.paths(images)) * images.views)
        steps = []
        for part in tqdm(positions.split(_IMAGES_A_STEP), f"{model.name} on {images.key}"):
            pictures = (self.view(images, position) for position in part.tolist())
            steps.append(engine.run(torch.stack(list(map(model.preprocessing.crop, pictures)))))
        return [torch.cat(outputs).cpu() for outputs in zip(*steps, strict=True)]


@cache
def _list_paths(root: Path, classes: tuple[str, ...]) -> list[Path]:
    return [path for path in scan_folder(root).paths if not classes or path.parent.name in classes]


def _view(images: ImageSet, position: int, path: Path) -> Image.Image:
    seed = zlib.crc32(f"{images.key}/{position}".encode())
    picture = decode_image(path)
    margins = np.random.default_rng(seed).uniform(0, images.crop_by, 4) * min(picture.size)
    left, top, right, bottom = map(int, margins)
    view = ImageOps.crop(picture, (left, top, right, bottom)).resize(picture.size)
    if images.corruption in FAULTS:
        return apply_fault(view, images.corruption, seed)
    return corrupt(view, images.corruption, images.severity, seed)
