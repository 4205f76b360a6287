"""Runs several models on the same images, each decoded once."""

import contextlib
import io
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor

from acclimate.classifiers.loading import Model
from acclimate.engines import Engine, join_passes
from acclimate.engines.choice import choose_engine
from acclimate.engines.cores import divide_cores
from acclimate.engines.eager import EagerEngine
from acclimate.errors import BadImagesError, ImageError
from acclimate.imaging import (
    Content,
    ImageInput,
    decode_image,
    encode_image,
    estimate_memory,
    identify_image,
    is_reduced,
    read_content,
)
from acclimate.imaging.budget import MemoryBudget
from acclimate.imaging.device_crops import Canvas, can_crop_on_device, upload
from acclimate.imaging.locations import is_remote
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.imaging.samples import Decoding
from acclimate.options import ModelOptions, name_file

# Other callers wait for a whole run.
_LARGEST_RUN = {"cpu": 16}
# With its crops, a waiting image then takes 1 MiB at most.
_MOST_PIXELS_KEPT = 188_000
# Decoding threads that one stream leaves to the others.
_SPARE_DECODERS = 2
_PREVIEW_SIDE = 512


@dataclass(frozen=True)
class PreparedImage:
    id: str
    crops: dict[Preprocessing, Tensor]
    pixels: npt.NDArray[np.uint8] | None = None
    """In the place of `crops`, where the device will make them."""
    is_exact: bool = False
    """Whether it is to get the first model's own answer, with no shortcut on the way."""
    original: ImageInput | None = None
    """What to prepare again for that, where the crops are only close to the model's own."""
    file: bytes | None = None
    """For a model server that decodes images itself."""
    outputs: Tensor | None = None
    """The first model's, where it runs elsewhere."""
    name: str | None = None
    picture: Image.Image | None = None
    """Where `crops` has only the first model's, since the others may never be needed."""

    def crop(self, preprocessing: Preprocessing) -> Tensor:
        if self.picture and preprocessing not in self.crops:
            return preprocessing.crop(self.picture)
        return self.crops[preprocessing]


def check_prepared(results: Sequence[PreparedImage | str]) -> list[PreparedImage]:
    """All the images, or an error that names each one that could not be read."""
    if reasons := {at: result for at, result in enumerate(results) if isinstance(result, str)}:
        raise BadImagesError(reasons)
    return [result for result in results if isinstance(result, PreparedImage)]


class Runner:
    def __init__(
        self,
        models: Sequence[Model],
        device: torch.device,
        options: ModelOptions,
        min_side: int = 0,
    ) -> None:
        """`min_side` is that of a model that does not run here. An image's id depends on it."""
        self.decoding = Decoding(options.bit_depth, options.bands)
        self.models = tuple(models)
        self.device = device
        self.engines = [
            choose_engine(model, device, options.precision, watch=True) for model in self.models
        ]
        self.cores = torch.get_num_threads()
        self.decoders = ThreadPoolExecutor(self.cores + _SPARE_DECODERS, "decode")
        self.decode_budget = MemoryBudget(options.decode_memory << 20)
        self.crops_on_device = device.type == "cuda" and self.models[0].origin != "remote"
        self.keeps_files = getattr(self.models[0].black_box, "takes_files", False)
        self._reads_crops = not (self.keeps_files or self.models[0].origin == "external")
        self._preprocessings = {model.preprocessing for model in self.models}
        self._min_side = max(min_side, *(each.decoded_side for each in self._preprocessings))
        self._last_batch = torch.cuda.Event() if device.type == "cuda" else None
        self._lock = threading.Lock()

    @cached_property
    def exact_engine(self) -> Engine:
        """For the first model. Made on first use, since it holds another copy of the weights."""
        fast = self.engines[0]
        return fast if fast.is_exact else EagerEngine(self.models[0], self.device, "fp32")

    @property
    def is_concurrent(self) -> bool:
        return all(engine.is_concurrent for engine in self.engines)

    @property
    def best_batch(self) -> int:
        """The fewest images that keep the device busy. With more, other streams only wait."""
        if self.device.type == "cuda":
            return 256
        return divide_cores()[0] if self.is_concurrent else max(4, self.cores)

    def describe_exact_engine(self) -> str:
        fast = self.engines[0]
        return str(fast) if fast.is_exact else f"fp32 ({EagerEngine.runtime})"

    def prepare(self, image: ImageInput, exact: bool = False, lazy: bool = False) -> PreparedImage:
        """Decodes once, for all the models. Any thread may call this.

        `lazy` says that only the first model is sure to run.
        """
        content, exact = read_content(image), exact and self._reads_crops
        with self.decode_budget.reserve(
            estimate_memory(content, None if exact else self._min_side)
        ):
            prepared = replace(self._decode(image, content, exact, lazy), name=name_file(image))
        if self._reads_crops:
            return prepared
        file = encode_image(content) if self.keeps_files else None
        return replace(prepared, is_exact=True, original=None, file=file)

    def _decode(
        self, image: ImageInput, content: Content, exact: bool, lazy: bool
    ) -> PreparedImage:
        picture = decode_image(content, self.decoding, min_side=self._min_side)
        id_, wanted = identify_image(picture), self._preprocessings
        if exact:
            crops = {each: each.crop(picture) for each in wanted}
            if is_reduced(picture):
                # The id stays that of the reduced picture, so that it is the same in either mode.
                own = self.models[0].preprocessing
                crops[own] = own.crop(decode_image(content, self.decoding))
            return PreparedImage(id_, crops, is_exact=True)
        original: ImageInput | None = None
        if is_reduced(picture):
            # A path, where there is one, holds no memory.
            original = image if isinstance(image, str | os.PathLike) else content
        if self.crops_on_device and all(can_crop_on_device(each, picture) for each in wanted):
            pixels = np.asarray(picture)
            return PreparedImage(id_, {}, pixels, original=pixels if original is None else original)
        if lazy and picture.width * picture.height <= _MOST_PIXELS_KEPT:
            own = self.models[0].preprocessing
            return PreparedImage(id_, {own: own.crop(picture)}, original=original, picture=picture)
        return PreparedImage(id_, {each: each.crop(picture) for each in wanted}, original=original)

    def preview(self, content: bytes) -> bytes:
        """A small PNG of the whole image, as it is decoded for the models."""
        with self.decode_budget.reserve(estimate_memory(content, _PREVIEW_SIDE)):
            picture = decode_image(content, self.decoding, min_side=_PREVIEW_SIDE)
            picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        picture.save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()

    def prepare_exactly(self, image: PreparedImage) -> PreparedImage:
        if image.original is None:
            return replace(image, is_exact=True)
        return replace(self.prepare(image.original, exact=True), name=image.name)

    def try_prepare(
        self, image: ImageInput | ImageError, exact: bool = False, lazy: bool = False
    ) -> PreparedImage | str:
        """Or why it cannot be read. An image may be the error that fetching it raised."""
        try:
            return str(image) if isinstance(image, ImageError) else self.prepare(image, exact, lazy)
        except ImageError as error:
            return (
                f"{image!s}: {error}"
                if isinstance(image, str | os.PathLike) or is_remote(image)
                else str(error)
            )

    def try_prepare_all(
        self, images: Iterable[ImageInput], exact: bool = False, lazy: bool = False
    ) -> list[PreparedImage | str]:
        # An open file is read in turn. So is an iterator, which may reuse one buffer.
        is_parallel = isinstance(images, list | tuple | np.ndarray) and not any(
            isinstance(each, io.IOBase) or getattr(each, "fp", None) is not None for each in images
        )
        # A picture that is kept must not be such a buffer.
        prepare = partial(self.try_prepare, exact=exact, lazy=lazy and is_parallel)
        return list(self.decoders.map(prepare, images) if is_parallel else map(prepare, images))

    def run(
        self, images: Sequence[PreparedImage], models: range | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """The first of these models' crops, and each one's outputs. By default, all of them run.

        Either all the images are exact, or none. Out of memory, it tries half as many.
        """
        models = models or range(len(self.models))
        size = min(len(images), _LARGEST_RUN.get(self.device.type, 256))
        while True:
            try:
                parts = [
                    self._run_part(images[start : start + size], models)
                    for start in range(0, len(images), size)
                ]
                break
            except torch.OutOfMemoryError, MemoryError:
                if size == 1:
                    raise
            size = (size + 1) // 2
        if len(parts) == 1:
            return parts[0]
        crops, outputs = zip(*parts, strict=True)
        return torch.cat(crops), [join_passes(list(each)) for each in zip(*outputs, strict=True)]

    def _run_part(
        self, images: Sequence[PreparedImage], models: range
    ) -> tuple[Tensor, list[list[Tensor]]]:
        given = [each.outputs for each in images if each.outputs is not None and 0 in models]
        engines = {
            at: self.exact_engine if at == 0 and images[0].is_exact else self.engines[at]
            for at in models[bool(given) :]
        }
        is_concurrent = all(engine.is_concurrent for engine in engines.values())
        with contextlib.nullcontext() if is_concurrent else self._lock:
            crops = self.crop(images, {self.models[at].preprocessing for at in models})
            if self._last_batch:
                # One batch is launched ahead. Any more, and waiting requests would never merge.
                self._last_batch.synchronize()
            waits = [
                each.start(crops[self.models[at].preprocessing]) for at, each in engines.items()
            ]
            if given:
                waits.insert(0, lambda: [upload(torch.stack(given), self.device)] * 2)
            if self._last_batch:
                self._last_batch.record(torch.cuda.current_stream(self.device))
            return crops[self.models[models[0]].preprocessing], [wait() for wait in waits]

    def crop(
        self, images: Sequence[PreparedImage], wanted: set[Preprocessing]
    ) -> dict[Preprocessing, Tensor]:
        pictures = [image.pixels for image in images if image.pixels is not None]
        canvas = Canvas(pictures, self.device) if pictures else None
        crops = {}
        for each in wanted:
            parts = [canvas.crop(each)] if canvas else []
            if cropped := [image.crop(each) for image in images if image.crops]:
                parts.append(upload(torch.stack(cropped), self.device))
            crops[each] = parts[0]
            if len(parts) > 1:
                order = torch.tensor([bool(image.crops) for image in images]).argsort(stable=True)
                crops[each] = torch.cat(parts)[upload(order.argsort(), self.device)]
        return crops
