"""The library's front door: models and streams behind one object."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, Unpack

from acclimate.options import STREAM, SUGGESTIONS, TOP_K, Options, Overrides, PathLike
from acclimate.streams import ImageInput, StreamFactory, StreamManager, StreamPool
from acclimate.types import ModelInfo, Moment, Prediction, StreamInfo, StreamKey


def _taking[**P](
    options: Callable[P, Options],
) -> Callable[[Callable[[Any, Options], None]], Callable[Concatenate[Any, P], None]]:
    """Gives a constructor the arguments of `Options`, for editors and `help` too."""

    def decorate(construct: Callable[[Any, Options], None]) -> Callable[Concatenate[Any, P], None]:
        def initialise(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> None:
            construct(self, options(*arguments, **keywords))

        initialise.__signature__ = inspect.signature(Options.__init__)  # type: ignore[attr-defined]
        return initialise

    return decorate


class Adapter:
    """A classifier that adapts to each stream of images that it is shown.

    `model` is the name or folder of a timm or transformers model, an ONNX file, an architecture
    (with `checkpoint`) or a module. `labels` is a file or a list of class names.
    `reference` is labelled images from the model's own domain: class folders, or a CSV.
    Threads may share an adapter.
    """

    @_taking(Options)
    def __init__(self, options: Options) -> None:
        self.manager = StreamManager(StreamPool(StreamFactory(options)))

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        stream: str = STREAM,
        top_k: int = TOP_K,
        explain: bool = False,
        learn: bool = True,
    ) -> list[Prediction]:
        """Answers one batch. With an unreadable image in it, raises and changes nothing.

        With `learn=False`, the images leave no trace in the stream.
        """
        key = StreamKey("", stream)
        if not (batch := self.manager.encode(images, exact=self.manager.is_shadow(key))):
            return []
        return self.manager.answer(
            key, batch, top_k=top_k, explain=explain, learn=learn
        ).predictions

    def feedback(
        self, labels: Mapping[str, str | int | None], *, stream: str = STREAM
    ) -> StreamInfo:
        """Sets true labels, by prediction id: all of them, or none. None withdraws a label."""
        return self.manager.feedback(StreamKey("", stream), labels)

    def suggest(
        self, count: int = SUGGESTIONS, *, stream: str = STREAM, purpose: str = "teach"
    ) -> list[str]:
        """The ids whose labels would teach most, or for an "audit", would measure the gain."""
        return [image.id for image in self.manager.suggest(StreamKey("", stream), count, purpose)]

    def streams(self, search: str = "", limit: int | None = None) -> list[StreamInfo]:
        """In the order of their names; with `search`, those whose name holds it."""
        return self.manager.list_streams("", search, limit)

    def describe(self, stream: str = STREAM) -> StreamInfo:
        return self.manager.describe(StreamKey("", stream))

    def history(self, stream: str = STREAM) -> list[Moment]:
        """The stream's signals over time, oldest first."""
        return self.manager.history(StreamKey("", stream))

    def configure(self, stream: str = STREAM, **settings: Unpack[Overrides]) -> StreamInfo:
        """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
        return self.manager.configure(StreamKey("", stream), settings)

    def forget(self, stream: str = STREAM) -> None:
        self.manager.forget(StreamKey("", stream))

    def set_shadow(self, shadow: bool) -> None:
        """For every stream that has no such setting of its own."""
        self.manager.set_shadow("", shadow)

    def model(self) -> ModelInfo:
        return self.manager.describe_model()

    def export(self, folder: PathLike, *, stream: str = STREAM) -> None:
        """Writes the weights of the stream's learner as a new timm folder."""
        self.manager.export(StreamKey("", stream), folder)

    def warm_up(self) -> None:
        """Answers a blank image on a stream that is not kept, so that the first call is fast."""
        self.manager.warm_up()
