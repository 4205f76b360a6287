"""The library's front door: models and streams behind one object."""

import contextlib
import copy
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import nn

from acclimate import options
from acclimate.devices import choose_device, trains_in_bf16
from acclimate.encoder import Encoded, Encoder, PreparedImage, check_prepared
from acclimate.errors import ModelError, SettingError
from acclimate.export import export_model
from acclimate.images import ImageInput
from acclimate.learners import Learner, find_learner
from acclimate.learning import LearningSettings
from acclimate.loading import PathLike, load_generics, load_source
from acclimate.predictions import Prediction, build_predictions
from acclimate.preprocessing import Preprocessing
from acclimate.registry import Registry, StreamKey
from acclimate.search import choose_search
from acclimate.stream import Stream, StreamInfo
from acclimate.suggestions import suggest_rows
from acclimate.trainee import Trainee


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
        learner: str = options.NO_LEARNER,
        guard: bool = True,
        step_images: int = options.STEP_IMAGES,
        learning_rate: float | None = None,
        bank_capacity: int = options.BANK_CAPACITY,
        max_streams: int = options.MAX_STREAMS,
        stream_memory: int = options.STREAM_MEMORY_MB,
        search: str = "torch",
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        # Settings are checked first: a typo should not cost a download.
        if not generic:
            raise SettingError(f"Give at least one generic extractor, such as {options.GENERIC}.")
        self.method = options.check_choice("method", method, options.METHODS)
        self.learning = LearningSettings(
            learner=learner, guard=guard, step_images=step_images, learning_rate=learning_rate
        )
        self._bank_capacity = options.check_count("bank_capacity", bank_capacity)
        self.registry = Registry(
            self._create,
            options.check_count("max_streams", max_streams),
            options.check_count("stream_memory", stream_memory),
        )
        options.check_choice("precision", precision, options.PRECISIONS)
        chosen_device = choose_device(device)
        self.search = choose_search(search, chosen_device)

        with torch.inference_mode(False):
            source = load_source(
                model, checkpoint=checkpoint, labels=labels, preprocessing=preprocessing
            )
            self.encoder = Encoder(source, load_generics(generic), chosen_device, precision)
        self.labels = source.labels
        self.on_step: Callable[[str | None], object] = lambda harm: None
        """Called after each step of any learner, with the reason if it was undone."""
        self._owner = ""
        self.decoders = ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="decode")
        # A learner that does not suit the model fails now, not at the first image.
        self.registry.check_memory(self._create("").count_bytes())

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
        with self._plain_modes():
            batch = self.encoder.encode(prepared)
        return self.answer(batch, stream=stream, top_k=top_k, explain=explain)

    def answer(self, batch: Encoded, *, stream: str, top_k: int, explain: bool) -> list[Prediction]:
        """The second half of `predict`, for callers that encode several streams together."""
        options.check_count("top_k", top_k)
        _check_finite(batch)
        with self._plain_modes(), self.registry.use(self.key(stream), create=True) as opened:
            answers = opened.answer(batch, explain=explain)
            for harm in opened.learning.take_outcomes() if opened.learning else ():
                self.on_step(harm)
        return build_predictions(batch, answers, self.labels, top_k)

    def feedback(
        self, labels: Mapping[str, str | int | None], *, stream: str = options.STREAM
    ) -> StreamInfo:
        """Pins true labels, by prediction id: all of them, or none. None withdraws a label."""
        classes = {
            id_: None if label is None else self.labels.index(label)
            for id_, label in labels.items()
        }
        with self._plain_modes(), self.registry.change(self.key(stream)) as opened:
            opened.bank.pin(classes)
        return opened.describe()

    def suggest(
        self, count: int = options.SUGGESTIONS, *, stream: str = options.STREAM
    ) -> list[str]:
        """The ids that are most worth labelling, best first."""
        options.check_count("count", count)
        with self._plain_modes(), self.registry.use(self.key(stream)) as opened:
            return [opened.bank.ids[row] for row in suggest_rows(opened.bank, count)]

    def warm_up(self) -> None:
        """Answers a blank image on a stream that is not kept, so that the first call is fast."""
        with self._plain_modes():
            batch = self.encoder.encode(self._prepare(Image.new("RGB", (64, 64), "grey")))
            _check_finite(batch)
            Stream("", method=self.method, bank_capacity=1, search=self.search).answer(batch)

    def streams(self) -> list[StreamInfo]:
        return self.registry.describe_all(self._owner)

    def describe(self, stream: str = options.STREAM) -> StreamInfo:
        return self.registry.describe(self.key(stream))

    def configure(
        self,
        stream: str = options.STREAM,
        *,
        method: str | None = None,
        learner: str | None = None,
        guard: bool | None = None,
        step_images: int | None = None,
        learning_rate: float | None = None,
    ) -> StreamInfo:
        """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
        if method is not None:
            options.check_choice("method", method, options.METHODS)
        with self._plain_modes(), self.registry.change(self.key(stream), create=True) as opened:
            now = opened.settings
            if learner not in (None, now.learner):
                # One learner's rate means nothing to another.
                now = replace(now, learning_rate=None)
            given = {
                "learner": learner,
                "guard": guard,
                "step_images": step_images,
                "learning_rate": learning_rate,
            }
            changes: dict[str, Any] = {name: new for name, new in given.items() if new is not None}
            opened.use_learner(replace(now, **changes), self.create_learner)
            opened.use_method(method or opened.method)
            opened.chosen |= changes.keys() | ({"method"} if method else set())
        return opened.describe()

    def export(self, folder: PathLike, *, stream: str = options.STREAM) -> None:
        """Writes the weights of the stream's learner as a new timm folder."""
        with self._plain_modes(), self.registry.use(self.key(stream)) as opened:
            if not opened.learning:
                raise SettingError(
                    f"The stream {stream!r} has no learner: set one, such as pstarc."
                )
            export_model(self.encoder.source, opened.learning.learner.trainee.network, Path(folder))

    def forget(self, stream: str = options.STREAM) -> None:
        with self._plain_modes():
            self.registry.forget(self.key(stream))

    def for_owner(self, owner: str) -> Self:
        """The same models, with a set of streams that no other owner sees."""
        view = copy.copy(self)
        view._owner = owner
        return view

    def key(self, stream: str) -> StreamKey:
        return StreamKey(self._owner, stream)

    def apply_defaults(self, stream: Stream) -> None:
        """For all that was not chosen for the stream itself. What it has learned is never lost."""
        if "method" not in stream.chosen:
            stream.use_method(self.method)
        if not stream.learning:
            own = {name: getattr(stream.settings, name) for name in stream.chosen - {"method"}}
            stream.use_learner(replace(self.learning, **own), self.create_learner)

    def create_learner(self, name: str) -> Learner:
        encoder = self.encoder
        bf16 = trains_in_bf16(encoder.device, encoder.precision)
        with self._plain_modes():
            return find_learner(name)(Trainee(encoder.source, encoder.device, bf16=bf16))

    @contextlib.contextmanager
    def _plain_modes(self) -> Iterator[None]:
        """A bank outlives a call, so the caller's torch modes must not reach its tensors."""
        plain_precision = torch.autocast(self.encoder.device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), plain_precision:
            yield

    def _prepare(self, images: ImageInput | Iterable[ImageInput]) -> list[PreparedImage]:
        is_array = isinstance(images, np.ndarray) and images.ndim < 4
        iterates_over_parts = isinstance(images, bytes | bytearray | str | io.IOBase | torch.Tensor)
        is_one = is_array or iterates_over_parts or not isinstance(images, Iterable)
        batch = cast(Iterable[ImageInput], [images] if is_one else images)
        if isinstance(batch, list | tuple | np.ndarray) and not any(map(_is_shared, batch)):
            results = list(self.decoders.map(self.encoder.try_prepare, batch))
        else:
            results = list(map(self.encoder.try_prepare, batch))
        return check_prepared(results)

    def _create(self, name: str) -> Stream:
        stream = Stream(
            name, method=self.method, bank_capacity=self._bank_capacity, search=self.search
        )
        self.apply_defaults(stream)
        return stream


def _check_finite(batch: Encoded) -> None:
    if batch.logits.softmax(1).isnan().any():
        raise ModelError("The model's output is not finite: check its weights, or use fp32.")


def _is_shared(image: ImageInput) -> bool:
    """An open file is read in turn. So is an iterator, which may reuse one buffer."""
    return isinstance(image, io.IOBase) or getattr(image, "fp", None) is not None
