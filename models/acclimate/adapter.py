"""The library's front door: models and streams behind one object."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Unpack

from acclimate.options import STREAM, SUGGESTIONS, TOP_K, Options, Overrides, PathLike
from acclimate.streams import ImageInput, Metadata, StreamFactory, StreamManager, StreamPool
from acclimate.types import ModelInfo, Moment, Prediction, StreamInfo, StreamKey, TrueLabel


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

    `model` is a model's name, folder or file, an architecture (with `checkpoint`), a model server's
    URL, a module or other callable, or "external". `labels` is a file or a list of class names.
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
        names: Sequence[str | None] | None = None,
        logits: Any = None,
        probabilities: Any = None,
    ) -> list[Prediction]:
        """Answers one batch. With an unreadable image in it, raises and changes nothing.

        With `learn=False`, the images leave no trace in the stream. `names` are your own ids for
        them. An external model needs its `logits` or `probabilities`, as [images, classes].
        """
        key, metadata = StreamKey("", stream), Metadata(names, logits, probabilities)
        exact, lazy = self.manager.is_shadow(key), bool(self.manager.find_router(key))
        if not (batch := self.manager.encode(images, metadata, exact=exact, lazy=lazy)):
            return []
        return self.manager.answer(
            key, batch, top_k=top_k, explain=explain, learn=learn
        ).predictions

    def feedback(
        self, labels: Mapping[str, str | int | None], *, stream: str = STREAM
    ) -> StreamInfo:
        """Sets true labels, by id or name: all of them, or none. None withdraws a label."""
        return self.manager.feedback(StreamKey("", stream), labels)

    def labels(self, stream: str = STREAM) -> list[TrueLabel]:
        """All that were given as feedback, in the order in which their images came."""
        return self.manager.list_labels(StreamKey("", stream))

    def erase(self, image: str, *, stream: str = STREAM) -> None:
        """Removes the image with this id or name from the stream, with its label."""
        self.manager.erase(StreamKey("", stream), image)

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
