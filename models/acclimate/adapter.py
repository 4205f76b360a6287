"""The library's front door: models and streams behind one object."""

import contextlib
import copy
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import nn

from acclimate import options
from acclimate.bank.search import choose_search
from acclimate.bank.suggestions import suggest_rows
from acclimate.classifiers import GivenLabels, PathLike, load_generics, load_source
from acclimate.classifiers.export import export_model
from acclimate.classifiers.loaded import GivenPreprocessing
from acclimate.classifiers.support import check_method
from acclimate.engines.devices import choose_device, limit_threads, plain_modes
from acclimate.engines.encoder import Encoded, Encoder
from acclimate.engines.runner import PreparedImage, check_prepared
from acclimate.errors import ModelError, SettingError
from acclimate.imaging import ImageInput, as_batch
from acclimate.imaging.samples import Decoding
from acclimate.imaging.synthetic import draw_sample
from acclimate.learners.online import LearningSettings
from acclimate.options import StreamKey
from acclimate.signals import bank_map
from acclimate.streams.answers import build_predictions
from acclimate.streams.factory import StreamFactory
from acclimate.streams.pool import Registry
from acclimate.types import MapPoint, ModelInfo, Moment, Prediction, StoredImage, StreamInfo


class Adapter:
    """A classifier that adapts to each stream of images that it is shown.

    `model` is the name or folder of a timm or transformers model, an ONNX file, an architecture
    (with `checkpoint`) or a module. `labels` is a file or a list of class names.
    Threads may share an adapter.
    """

    def __init__(
        self,
        model: PathLike | nn.Module = options.MODEL,
        *,
        checkpoint: PathLike | None = None,
        checkpoint_key: str | None = None,
        labels: GivenLabels = None,
        preprocessing: GivenPreprocessing = None,
        outputs: str = "auto",
        bit_depth: int | None = None,
        bands: Sequence[int] | None = None,
        generic: PathLike | Sequence[PathLike] = options.GENERIC,
        method: str = options.METHOD,
        learner: str = options.NO_LEARNER,
        guard: bool = True,
        step_images: int = options.STEP_IMAGES,
        learning_rate: float | None = None,
        shadow: bool = False,
        thumbnails: bool = False,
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
        options.check_choice("method", method, options.METHODS)
        learning = LearningSettings(
            learner=learner, guard=guard, step_images=step_images, learning_rate=learning_rate
        )
        options.check_count("bank_capacity", bank_capacity)
        options.check_count("max_streams", max_streams)
        options.check_count("stream_memory", stream_memory)
        options.check_choice("precision", precision, options.PRECISIONS)
        decoding = Decoding(bit_depth, bands)
        limit_threads()
        chosen_device = choose_device(device)
        chosen_search = choose_search(search, chosen_device)

        with torch.inference_mode(False):
            source = load_source(
                model,
                checkpoint=checkpoint,
                checkpoint_key=checkpoint_key,
                labels=labels,
                preprocessing=preprocessing,
                outputs=outputs,
            )
            check_method(source, method)
            self.encoder = Encoder(
                source, load_generics(generic), chosen_device, precision, decoding
            )
        self.labels = source.labels
        self.factory = StreamFactory(self.encoder, chosen_search, method, learning, bank_capacity)
        self.registry = Registry(self.factory.create, max_streams, stream_memory)
        """A server puts one that stores its streams in the place of this one."""
        self.shadow_by_default = shadow
        self.keeps_thumbnails = thumbnails
        self.on_step: Callable[[str | None], object] = lambda harm: None
        """Called after each step of any learner, with the reason if it was undone."""
        self.on_drift: Callable[[int], object] = lambda changes: None
        """Called after each batch, with the number of change points in it."""
        self._owner = ""
        self.decoders = ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="decode")
        # A learner that does not suit the model fails now, not at the first image.
        self.registry.check_memory(self.factory.create("").count_bytes())

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        stream: str = options.STREAM,
        top_k: int = options.TOP_K,
        explain: bool = False,
    ) -> list[Prediction]:
        """Answers one batch. With an unreadable image in it, raises and changes nothing."""
        prepared = self._prepare(images, exact=self.expects_shadow(stream))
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
            shadow = self._find_shadow(opened.shadow)
            if shadow and not batch.is_exact:
                # The stream was in a store, or has just been switched.
                _check_finite(batch := self.encoder.encode_exactly(batch))
            changes = opened.monitor.changes
            answers = opened.answer(batch, explain=explain)
            self.on_drift(opened.monitor.changes - changes)
            if self.keeps_thumbnails:
                opened.thumbnails.add(batch, opened.bank)
            for harm in opened.learning.take_outcomes() if opened.learning else ():
                self.on_step(harm)
        return build_predictions(batch, answers, self.labels, top_k=top_k, shadow=shadow)

    def feedback(
        self, labels: Mapping[str, str | int | None], *, stream: str = options.STREAM
    ) -> StreamInfo:
        """Sets true labels, by prediction id: all of them, or none. None withdraws a label."""
        classes = {
            id_: None if label is None else self.labels.index(label)
            for id_, label in labels.items()
        }
        with self._plain_modes(), self.registry.change(self.key(stream)) as opened:
            opened.set_labels(classes)
        return self.resolve_shadow(opened.describe())

    def suggest(
        self, count: int = options.SUGGESTIONS, *, stream: str = options.STREAM
    ) -> list[str]:
        """The ids that are most worth labelling, best first."""
        return [image.id for image in self.suggest_images(count, stream=stream)]

    def suggest_images(self, count: int, *, stream: str) -> list[StoredImage]:
        options.check_count("count", count)
        with self._plain_modes(), self.registry.read(self.key(stream)) as opened:
            return opened.bank.describe_rows(suggest_rows(opened.bank, count))

    def warm_up(self) -> None:
        """Answers a blank image on a stream that is not kept, so that the first call is fast."""
        self._try_image(Image.new("RGB", (64, 64), "grey"))

    def check_models(self) -> None:
        """Raises if they fail on a blank image, or on one like a photo."""
        self.warm_up()
        self._try_image(draw_sample(3))

    def model(self) -> ModelInfo:
        encoder, source = self.encoder, self.encoder.source
        return ModelInfo(
            model=Path(source.name).name,
            generic=[Path(generic.name).name for generic in encoder.generics],
            method=self.factory.method,
            learner=self.factory.learning.learner,
            device=str(encoder.device),
            precision=encoder.engines[0].precision,
            engines=list(map(str, encoder.engines)),
            labels=self.labels.names,
            aliases=self.labels.aliases,
            weights=source.weights,
            preprocessing=source.preprocessing.describe(),
            assumed_preprocessing=source.assumed,
            outputs=source.outputs.kind,
            shadow_engine=encoder.describe_exact_engine(),
            **vars(encoder.decoding),
        )

    def streams(self, search: str = "", limit: int | None = None) -> list[StreamInfo]:
        """In the order of their names; with `search`, those whose name holds it."""
        names = sorted(self.registry.list_names(self._owner))
        names = [name for name in names if search.casefold() in name.casefold()][:limit]
        found = self.registry.describe_some(self._owner, names)
        return [self.resolve_shadow(found[name]) for name in names if name in found]

    def describe(self, stream: str = options.STREAM) -> StreamInfo:
        return self.resolve_shadow(self.registry.describe(self.key(stream)))

    def history(self, stream: str = options.STREAM) -> list[Moment]:
        """The stream's signals over time, oldest first."""
        with self._plain_modes(), self.registry.read(self.key(stream)) as opened:
            return list(opened.monitor.history)

    def map(self, stream: str = options.STREAM) -> list[MapPoint]:
        """The newest images on a plane, with similar ones close together."""
        with self._plain_modes():
            with self.registry.read(self.key(stream)) as opened:
                if not (bank := opened.bank):
                    return []
                rows = bank.newest(bank_map.MOST_POINTS)
                images, features = bank.describe_rows(rows.tolist()), bank.generic_features[rows]
            places = bank_map.lay_out(features.cpu()).tolist()
        return [
            MapPoint(**vars(image), x=round(x, 4), y=round(y, 4))
            for image, (x, y) in zip(images, places, strict=True)
        ]

    def find_thumbnail(self, id_: str, *, stream: str) -> bytes | None:
        opened = self.registry.streams.get(self.key(stream))
        return opened.thumbnails.jpegs.get(id_) if opened else None

    @property
    def shadow(self) -> bool:
        """For every stream that has no such setting of its own."""
        return self.registry.shadows.get(self._owner, self.shadow_by_default)

    def set_shadow(self, shadow: bool) -> None:
        # Live by default needs no entry, and one would outvote a later start in shadow mode.
        self.registry.set_shadow(self._owner, shadow if shadow or self.shadow_by_default else None)

    def expects_shadow(self, stream: str) -> bool:
        """Its mode, as far as that is known with no wait for its lock or the store."""
        opened = self.registry.streams.get(self.key(stream))
        return self._find_shadow(opened.shadow if opened else None)

    def resolve_shadow(self, info: StreamInfo) -> StreamInfo:
        """A stream knows only its own setting, and not the server's."""
        return replace(info, shadow=self._find_shadow(info.own_shadow))

    def configure(
        self,
        stream: str = options.STREAM,
        *,
        method: str | None = None,
        learner: str | None = None,
        guard: bool | None = None,
        step_images: int | None = None,
        learning_rate: float | None = None,
        shadow: bool | Literal["default"] | None = None,
    ) -> StreamInfo:
        """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
        if method is not None:
            check_method(self.encoder.source, method)
        if shadow not in (None, True, False, "default"):
            raise SettingError(f"shadow must be True, False or 'default', not {shadow!r}.")
        with self._plain_modes(), self.registry.change(self.key(stream), create=True) as opened:
            if shadow is not None:
                opened.shadow = None if shadow == "default" else bool(shadow)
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
            opened.use_learner(replace(now, **changes), self.factory.create_learner)
            opened.use_method(method or opened.method)
            opened.chosen |= changes.keys() | ({"method"} if method else set())
        return self.resolve_shadow(opened.describe())

    def export(self, folder: PathLike, *, stream: str = options.STREAM) -> None:
        """Writes the weights of the stream's learner as a new timm folder."""
        with self._plain_modes(), self.registry.read(self.key(stream)) as opened:
            if not opened.learning:
                raise SettingError(
                    f"The stream {stream!r} has no learner: set one, such as pstarc."
                )
            export_model(self.encoder.source, opened.learning.learner.trainer.network, Path(folder))

    def forget(self, stream: str = options.STREAM) -> None:
        with self._plain_modes():
            self.registry.forget(self.key(stream))

    def for_owner(self, owner: str) -> Self:
        """The same models, with a set of streams that no other owner sees. Do not keep it: it
        would miss a later change of the registry or the hooks.
        """
        view = copy.copy(self)
        view._owner = owner
        return view

    def key(self, stream: str) -> StreamKey:
        return StreamKey(self._owner, stream)

    def _plain_modes(self) -> contextlib.AbstractContextManager[None]:
        return plain_modes(self.encoder.device)

    def _find_shadow(self, own: bool | None) -> bool:
        return self.shadow if own is None else own

    def _try_image(self, image: Image.Image) -> None:
        with self._plain_modes():
            batch = self.encoder.encode(self._prepare(image, exact=self.shadow))
            _check_finite(batch)
            if not batch.generic_features.isfinite().all():
                raise ModelError("A generic extractor's output is not finite: check its weights.")
            self.factory.create_bare("", self.factory.method, 1).answer(batch)

    def _prepare(
        self, images: ImageInput | Iterable[ImageInput], *, exact: bool
    ) -> list[PreparedImage]:
        batch, prepare = as_batch(images), partial(self.encoder.try_prepare, exact=exact)
        if isinstance(batch, list | tuple | np.ndarray) and not any(map(_is_shared, batch)):
            results = list(self.decoders.map(prepare, batch))
        else:
            results = list(map(prepare, batch))
        return check_prepared(results)


def _check_finite(batch: Encoded) -> None:
    if batch.logits.softmax(1).isnan().any():
        raise ModelError("The model's output is not finite: check its weights, or use fp32.")


def _is_shared(image: ImageInput) -> bool:
    """An open file is read in turn. So is an iterator, which may reuse one buffer."""
    return isinstance(image, io.IOBase) or getattr(image, "fp", None) is not None
