"""The library's front door: models and streams behind one object."""

import contextlib
import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import nn

from acclimate import options
from acclimate.encoder import Encoded, Encoder, PreparedImage
from acclimate.engine import choose_device, choose_precision
from acclimate.errors import (
    BadImagesError,
    ImageError,
    ModelError,
    SettingError,
    TooManyStreamsError,
    UnknownStreamError,
)
from acclimate.images import ImageInput
from acclimate.loading import PathLike, load_generic, load_source
from acclimate.predictions import Prediction, build_predictions
from acclimate.preprocessing import Preprocessing
from acclimate.search import choose_search
from acclimate.stream import Stream, StreamInfo
from acclimate.suggestions import suggest_rows


class Adapter:
    """A classifier that adapts to each stream of images that it is shown.

    `model` is a timm name, a timm folder, an architecture (with `checkpoint`) or a module.
    `labels` is a file or a list of class names. Threads may share an adapter.
    """

    def __init__(
        self,
        model: PathLike | nn.Module = options.MODEL,
        *,
        checkpoint: PathLike | None = None,
        labels: PathLike | Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        generic: PathLike | Sequence[PathLike] = options.GENERIC,
        method: str = options.METHOD,
        bank_capacity: int = options.BANK_CAPACITY,
        max_streams: int = options.MAX_STREAMS,
        search: str = "torch",
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        # Settings are checked first: a typo should not cost a download.
        generics = [generic] if isinstance(generic, str | os.PathLike) else generic
        if not generics:
            raise SettingError(f"Give at least one generic extractor, such as {options.GENERIC}.")
        self.method = options.check_choice("method", method, options.METHODS)
        self._bank_capacity = options.check_count("bank_capacity", bank_capacity)
        self._max_streams = options.check_count("max_streams", max_streams)
        chosen_device = choose_device(device)
        precision = choose_precision(precision, chosen_device)
        self._search = choose_search(search, chosen_device)

        source = load_source(
            model, checkpoint=checkpoint, labels=labels, preprocessing=preprocessing
        )
        self.labels = source.labels
        self.encoder = Encoder(source, list(map(load_generic, generics)), chosen_device, precision)
        self._streams: dict[str, Stream] = {}
        self._lock = threading.RLock()

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        stream: str = options.STREAM,
        top_k: int = options.TOP_K,
        explain: bool = False,
    ) -> list[Prediction]:
        """Answers one batch. With an unreadable image in it, raises and changes nothing."""
        prepared = self._prepare(images)
        if not prepared:
            return []
        with self._exclusively():
            batch = self.encoder.encode(prepared)
            return self.answer(batch, stream=stream, top_k=top_k, explain=explain)

    def answer(self, batch: Encoded, *, stream: str, top_k: int, explain: bool) -> list[Prediction]:
        """The second half of `predict`, for callers that encode several streams together."""
        options.check_count("top_k", top_k)
        _check_finite(batch)
        with self._exclusively():
            answers = self._open(stream).answer(batch, explain=explain)
        return build_predictions(batch, answers, self.labels, top_k)

    def feedback(
        self, labels: Mapping[str, str | int | None], *, stream: str = options.STREAM
    ) -> StreamInfo:
        """Pins true labels, by prediction id: all of them, or none. None withdraws a label."""
        classes = {
            id_: None if label is None else self.labels.index(label)
            for id_, label in labels.items()
        }
        with self._exclusively():
            self._find(stream).bank.pin(classes)
            return self.describe(stream)

    def suggest(
        self, count: int = options.SUGGESTIONS, *, stream: str = options.STREAM
    ) -> list[str]:
        """The ids that are most worth labelling, best first."""
        options.check_count("count", count)
        with self._exclusively():
            bank = self._find(stream).bank
            return [bank.ids[row] for row in suggest_rows(bank, count)]

    def warm_up(self) -> None:
        """Answers a blank image on a stream that is not kept, so that the first call is fast."""
        with self._exclusively():
            batch = self.encoder.encode(self._prepare(Image.new("RGB", (64, 64), "grey")))
            _check_finite(batch)
            self._create("warm-up").answer(batch)

    def streams(self) -> list[StreamInfo]:
        # No lock, so that monitoring never waits for a batch.
        return [stream.describe() for stream in list(self._streams.values())]

    def describe(self, stream: str = options.STREAM) -> StreamInfo:
        return self._find(stream).describe()

    def configure(self, stream: str = options.STREAM, *, method: str | None = None) -> StreamInfo:
        """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
        if method is not None:
            options.check_choice("method", method, options.METHODS)
        with self._exclusively():
            opened = self._open(stream)
            if method is not None:
                opened.use_method(method)
            return opened.describe()

    def forget(self, stream: str = options.STREAM) -> None:
        with self._exclusively():
            del self._streams[self._find(stream).name]

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        """A bank outlives a call, so the caller's torch modes must not reach its tensors."""
        plain_precision = torch.autocast(self.encoder.device.type, enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), plain_precision:
            yield

    def _prepare(self, images: ImageInput | Iterable[ImageInput]) -> list[PreparedImage]:
        is_array = isinstance(images, np.ndarray) and images.ndim < 4
        iterates_over_parts = isinstance(images, bytes | bytearray | str | io.IOBase | torch.Tensor)
        is_one = is_array or iterates_over_parts or not isinstance(images, Iterable)
        batch = cast(Iterable[ImageInput], [images] if is_one else images)
        prepared, reasons = [], {}
        for position, image in enumerate(batch):
            try:
                prepared.append(self.encoder.prepare(image))
            except ImageError as error:
                is_path = isinstance(image, str | os.PathLike)
                reasons[position] = f"{image!s}: {error}" if is_path else str(error)
        if reasons:
            raise BadImagesError(reasons)
        return prepared

    def _find(self, name: str) -> Stream:
        stream = self._streams.get(name)
        if stream is None:
            raise UnknownStreamError(f"There is no stream named {name[:200]!r}.")
        return stream

    def _open(self, name: str) -> Stream:
        if name not in self._streams:
            options.check_stream_name(name)
            if len(self._streams) >= self._max_streams:
                raise TooManyStreamsError(
                    f"The limit of {self._max_streams} streams is reached: "
                    "forget one, or raise max_streams."
                )
            self._streams[name] = self._create(name)
        return self._streams[name]

    def _create(self, name: str) -> Stream:
        return Stream(
            name, method=self.method, bank_capacity=self._bank_capacity, search=self._search
        )


def _check_finite(batch: Encoded) -> None:
    if batch.logits.softmax(1).isnan().any():
        raise ModelError("The model's output is not finite: check its weights, or use fp32.")
