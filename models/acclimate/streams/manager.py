"""All that can be done with streams. `Adapter` and the service both go through here."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from acclimate.bank import State, read_label
from acclimate.bank.suggestions import suggest_rows
from acclimate.classifiers.export import export_model
from acclimate.engines.devices import plain_modes
from acclimate.engines.encoder import Encoded, Metadata
from acclimate.engines.runner import check_prepared
from acclimate.errors import ModelError, SettingError, StateError, UnknownStreamError
from acclimate.imaging import ImageInput, as_batch
from acclimate.imaging.synthetic import draw_sample
from acclimate.options import (
    PURPOSES,
    UNKNOWN,
    Overrides,
    PathLike,
    StreamSettings,
    check_choice,
    check_range,
    check_stream_name,
)
from acclimate.signals import bank_map
from acclimate.signals.unfamiliarity import UNFAMILIAR
from acclimate.streams.answers import build_predictions
from acclimate.streams.pool import StreamPool
from acclimate.streams.shortcut import Router
from acclimate.streams.stream import Stream, StreamConfig
from acclimate.types import (
    TROUBLES,
    MapPoint,
    ModelInfo,
    Moment,
    Prediction,
    StoredImage,
    StreamInfo,
    StreamKey,
    TrueLabel,
)

_NO_METADATA = Metadata()


@dataclass(frozen=True)
class Outcome:
    """Of one batch."""

    predictions: list[Prediction]
    steps: list[str | None]
    """For each step that a learner took, why it was undone, or None."""
    change_points: int
    skipped: int
    """Images that the student answered."""
    is_behind: bool


class StreamManager:
    """Threads may share one."""

    def __init__(self, pool: StreamPool) -> None:
        self.pool = pool
        self.factory, self.options = pool.factory, pool.factory.options
        self.encoder = pool.factory.encoder

    def encode(
        self,
        images: ImageInput | Iterable[ImageInput],
        metadata: Metadata = _NO_METADATA,
        *,
        exact: bool,
        lazy: bool = False,
    ) -> Encoded | None:
        """With `exact`, for the model's own fp32 answers. None if there are no images.

        With `lazy`, the stream will run the extractors on the images that need them.
        """
        encoder = self.encoder
        prepared = check_prepared(encoder.try_prepare_all(as_batch(images), exact, lazy))
        with plain_modes(encoder.device):
            return (
                encoder.encode(encoder.attach(prepared, metadata), lazy=lazy) if prepared else None
            )

    def answer(
        self,
        key: StreamKey,
        batch: Encoded,
        *,
        top_k: int,
        explain: bool,
        learn: bool = True,
        defer: bool = False,
    ) -> Outcome:
        """With `defer`, call `catch_up` afterwards if the outcome `is_behind`."""
        check_range("top_k", top_k, 1)
        _check_finite(batch)
        with self._open(self.pool.use(key, create=True) if learn else self._peek(key)) as stream:
            shadow = bool(stream.overrides.get("shadow", self.read_shadow(key.owner)))
            if shadow and not batch.is_exact:
                # The stream was in a store, or has just been switched.
                _check_finite(batch := self.encoder.encode_exactly(batch))
            before, skipped = stream.monitor.changes, stream.shortcut.skipped
            answers = stream.answer(batch, explain=explain, learn=learn, defer=defer)
            skipped, is_behind = stream.shortcut.skipped - skipped, learn and stream.is_behind
            if self.options.thumbnails and learn:
                stream.thumbnails.add(batch, stream.bank)
            steps = stream.learning.take_outcomes() if stream.learning else []
            change_points = stream.monitor.changes - before
        labels = self.encoder.source.labels
        predictions = build_predictions(batch, answers, labels, top_k=top_k, shadow=shadow)
        if self.factory.log:
            self.factory.log.write(key, predictions, self.encoder.source.fingerprint)
        return Outcome(predictions, steps, change_points, skipped, is_behind)

    def catch_up(self, key: StreamKey) -> None:
        with contextlib.suppress(UnknownStreamError), self._open(self.pool.use(key)) as stream:
            stream.catch_up()

    def find_router(self, key: StreamKey) -> Router | None:
        """Says which images would now need the extractors, with no wait for the stream's lock."""
        return stream.shortcut.router if (stream := self.pool.streams.get(key)) else None

    def feedback(self, key: StreamKey, labels: Mapping[str, str | int | None]) -> StreamInfo:
        names = self.encoder.source.labels
        classes = {
            id_: None if each is None else read_label(each, names) for id_, each in labels.items()
        }
        with self._open(self.pool.change(key)) as stream:
            stream.set_labels(classes)
        return self.resolve(key.owner, stream.describe())

    def list_labels(self, key: StreamKey) -> list[TrueLabel]:
        with self._open(self.pool.inspect(key)) as stream:
            found = stream.labelling.list_labels()
        labels = self.encoder.source.labels
        names = {at: UNKNOWN if at < 0 else labels.describe(at) for at in {at for *_, at in found}}
        return [TrueLabel(id_, name, names[at]) for id_, name, at in found]

    def erase(self, key: StreamKey, image: str) -> None:
        with self._open(self.pool.change(key)) as stream:
            stream.erase(image)
        self.pool.scrub()

    def configure(
        self, key: StreamKey, changes: Mapping[str, Any], *, create: bool = True
    ) -> StreamInfo:
        if unknown := changes.keys() - Overrides.__annotations__.keys():
            raise TypeError(f"A stream has no setting {min(unknown)!r}.")
        given = {name: value for name, value in changes.items() if value is not None}
        if (shadow := given.get("shadow")) not in (None, True, False, "default"):
            raise SettingError(f"shadow must be True, False or 'default', not {shadow!r}.")
        if not isinstance(frozen := given.get("frozen", False), bool):
            raise SettingError(f"frozen must be True or False, not {frozen!r}.")
        self.factory.check_method(self.factory.config.defaults.override(given).method)
        original = given.pop("copy_of", None)
        # Before this stream's lock is taken, since nothing may hold two.
        parts = None if original is None else self._copy_state(key, original)
        with self._open(self.pool.change(key, create=create)) as stream:
            # The same request may come twice.
            if parts and (stream.copy_of != original or stream.images):
                if stream.bank:
                    raise SettingError(
                        f"copy_of would overwrite what {key.name!r} has learned: delete that "
                        "stream first, or choose a new name."
                    )
                stream.copy_from(original, parts)
            stream.configure(given, self.encoder.source.labels)
        return self.resolve(key.owner, stream.describe())

    def forget(self, key: StreamKey) -> None:
        with plain_modes(self.encoder.device):
            self.pool.forget(key)

    def describe(self, key: StreamKey) -> StreamInfo:
        return self.resolve(key.owner, self.pool.describe(key))

    def list_streams(
        self, owner: str, search: str, limit: int | None, order: str = "name"
    ) -> list[StreamInfo]:
        names = sorted(self.pool.list_names(owner))
        names = [name for name in names if search.casefold() in name.casefold()]
        described = self.pool.describe_some(owner, names[:limit] if order == "name" else names)
        found = [described[name] for name in names if name in described]
        if order == "trouble":
            found.sort(
                key=lambda info: ((*TROUBLES, None).index(info.trouble), -(info.trouble_since or 0))
            )
        return [self.resolve(owner, info) for info in found[:limit]]

    def resolve(self, owner: str, info: StreamInfo) -> StreamInfo:
        """With the settings in force. A stored stream knows only those of its last server."""
        shadow = self.read_shadow(owner) if info.own_shadow is None else info.own_shadow
        changes: dict[str, Any] = {"shadow": bool(shadow)}
        if info.overrides is not None:
            own = {name: value for name, value in vars(info).items() if name in info.overrides}
            # A stream with a method that this server lacks must not break a list.
            with contextlib.suppress(SettingError):
                changes |= vars(self.factory.config.defaults.override(own))
        if changes.get("learner", info.learner) != info.learner:
            changes |= {"steps": 0, "rollbacks": 0, "learner_in_use": False}
        return replace(info, **changes)

    def suggest(self, key: StreamKey, count: int, purpose: str = "teach") -> list[StoredImage]:
        check_range("count", count, 1)
        if check_choice("purpose", purpose, PURPOSES) == "audit":
            with self._open(self.pool.change(key)) as stream:
                return _describe_rows(stream, stream.draw_audit(count))
        with self._open(self.pool.read(key)) as stream:
            return _describe_rows(stream, suggest_rows(stream.bank, count))

    def list_images(self, key: StreamKey, count: int, unfamiliar: bool) -> list[StoredImage]:
        """The latest first."""
        with self._open(self.pool.read(key)) as stream:
            if not (bank := stream.bank):
                return []
            rows = bank.last_posted.argsort(stable=True).flip(0)
            rows = rows[bank.unfamiliar[rows] > UNFAMILIAR] if unfamiliar else rows
            return _describe_rows(stream, rows[:count].tolist())

    def history(self, key: StreamKey) -> list[Moment]:
        with self._open(self.pool.read(key)) as stream:
            return list(stream.monitor.history)

    def map(self, key: StreamKey) -> list[MapPoint]:
        """The newest images on a plane, with similar ones close together."""
        with self._open(self.pool.read(key)) as stream:
            if not (bank := stream.bank).has_evidence:
                return []
            rows = bank.newest(bank_map.MOST_POINTS)
            images, features = bank.describe_rows(rows.tolist()), bank.generic_features[rows]
        return [
            MapPoint(**vars(image), x=round(x, 4), y=round(y, 4))
            for image, (x, y) in zip(images, bank_map.lay_out(features.cpu()).tolist(), strict=True)
        ]

    def find_thumbnail(self, key: StreamKey, id_: str) -> bytes | None:
        stream = self.pool.streams.get(key)
        own = stream.thumbnails.jpegs.get(id_) if stream else None
        return own or self.factory.reference_thumbnails.jpegs.get(id_)

    def export(self, key: StreamKey, folder: PathLike) -> None:
        with self._open(self.pool.read(key)) as stream:
            if not stream.learning:
                raise SettingError(
                    f"The stream {key.name!r} has no learner: set one, such as pstarc."
                )
            export_model(self.encoder.source, stream.learning.learner.trainer.network, Path(folder))

    def read_shadow(self, owner: str) -> bool:
        """For every stream that has no such setting of its own."""
        return self.pool.shadows.get(owner, self.options.shadow)

    def set_shadow(self, owner: str, shadow: bool) -> None:
        # Live by default needs no entry, and one would outvote a later start in shadow mode.
        self.pool.set_shadow(owner, shadow if shadow or self.options.shadow else None)

    def is_shadow(self, key: StreamKey) -> bool:
        """Its mode, as far as that is known with no wait for its lock or the store."""
        overrides = stream.overrides if (stream := self.pool.streams.get(key)) else {}
        return bool(overrides.get("shadow", self.read_shadow(key.owner)))

    def warm_up(self) -> None:
        self._try_image(Image.new("RGB", (64, 64), "grey"))

    def check_models(self) -> None:
        """Raises if they fail on a blank image, or on one like a photo."""
        self.warm_up()
        self._try_image(draw_sample(3))

    def describe_model(self) -> ModelInfo:
        encoder, source = self.encoder, self.encoder.source
        return ModelInfo(
            model=Path(source.name).name,
            generic=[Path(generic.name).name for generic in encoder.generics],
            method=self.options.method,
            learner=self.options.learner,
            device=str(encoder.device),
            precision=encoder.engines[0].precision,
            engines=list(map(str, encoder.engines)),
            labels=source.labels.names,
            aliases=source.labels.aliases,
            weights=source.weights,
            preprocessing={}
            if source.origin == "external" or encoder.keeps_files
            else source.preprocessing.describe(),
            fingerprint=source.fingerprint,
            assumed_preprocessing=source.assumed,
            outputs=source.outputs.kind,
            shadow_engine=encoder.describe_exact_engine(),
            reference=self.factory.reference_info,
            **vars(encoder.decoding),
        )

    @contextlib.contextmanager
    def _open(self, opening: contextlib.AbstractContextManager[Stream]) -> Iterator[Stream]:
        with plain_modes(self.encoder.device), opening as stream:
            yield stream

    @contextlib.contextmanager
    def _peek(self, key: StreamKey) -> Iterator[Stream]:
        """A stream that does not exist is not made to."""
        with contextlib.ExitStack() as stack:
            try:
                stream = stack.enter_context(self.pool.read(key))
            except (UnknownStreamError, StateError) as error:
                stream = self.factory.create(check_stream_name(key.name))
                # One that cannot be read may be in shadow mode.
                stream.configure({"shadow": isinstance(error, StateError) or None})
            yield stream

    def _copy_state(self, key: StreamKey, original: object) -> dict[str, State]:
        if not isinstance(original, str) or original == key.name:
            raise SettingError(f"copy_of must name another stream, not {original!r}.")
        try:
            # As a change, which fails where a read would give an empty stand-in.
            with self._open(self.pool.change(StreamKey(key.owner, original))) as stream:
                return stream.copy_state()
        except UnknownStreamError:
            raise SettingError(f"copy_of names {original[:200]!r}, which is no stream.") from None

    def _try_image(self, image: Image.Image) -> None:
        batch = self.encode(image, self.encoder.stand_in(1), exact=self.read_shadow(""))
        assert batch
        _check_finite(batch)
        if not batch.generic_features.isfinite().all():
            raise ModelError("A generic extractor's output is not finite: check its weights.")
        config = StreamConfig(
            StreamSettings(method=self.options.method), 1, self.factory.config.search
        )
        with plain_modes(self.encoder.device):
            Stream("", config).answer(batch)


def _describe_rows(stream: Stream, rows: list[int]) -> list[StoredImage]:
    images = stream.bank.describe_rows(rows)
    names = stream.labelling.log.find_names([image.id for image in images])
    jpegs = stream.thumbnails.jpegs
    return [replace(i, name=names.get(i.id), has_thumbnail=i.id in jpegs) for i in images]


def _check_finite(batch: Encoded) -> None:
    if batch.logits.softmax(1).isnan().any():
        raise ModelError("The model's output is not finite: check its weights, or use fp32.")
