"""The errors a caller can cause. Each message is one sentence that names the cause."""

from collections.abc import Mapping, Sequence

from acclimate.types import Prediction


class AcclimateError(Exception):
    """Base of every error that the library raises on purpose."""

    code = "error"
    """Names the kind of error in an HTTP reply."""


class SettingError(AcclimateError):
    """An option has a value that cannot be used."""

    code = "bad_setting"


class ModelError(AcclimateError):
    """A model cannot be loaded, or gave an output that cannot be used."""

    code = "model_failed"


class ModelServerError(AcclimateError):
    """The server that holds the model is down or slow, or gave a reply that cannot be used."""

    code = "model_server_failed"


class ScoresError(AcclimateError):
    """The scores that a caller sent for an external model are missing, or cannot be used."""

    code = "bad_scores"


class LabelError(AcclimateError):
    """A name matches none of the model's classes, or several."""

    code = "unknown_label"


class ImageError(AcclimateError):
    """One input is not a readable picture."""

    code = "bad_image"


class BadImagesError(ImageError):
    """Some inputs of a call are not readable. `reasons` maps each one's position to why."""

    def __init__(self, reasons: Mapping[int, str], answered: Sequence[Prediction] = ()) -> None:
        self.reasons = dict(reasons)
        self.answered = list(answered)
        """The first inputs' predictions, where a client has sent them in earlier requests."""
        super().__init__("; ".join(f"image {at}: {why}" for at, why in reasons.items()))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A process pool hangs on an error that cannot be unpickled.
        return type(self), (self.reasons, self.answered)


class FeedbackError(AcclimateError):
    """Labels cannot be taken: an id is not in the bank, or there are too many."""

    code = "bad_feedback"


class UnknownImageError(AcclimateError):
    """The stream has no record of an image with this id or name."""

    code = "unknown_image"


class UnknownStreamError(AcclimateError):
    """No stream has this name."""

    code = "unknown_stream"


class TooManyStreamsError(AcclimateError):
    """A new stream would pass the limit on their number or their memory."""

    code = "too_many_streams"


class StateError(AcclimateError):
    """Stored state cannot be read or written."""

    code = "store_failed"


class RequestError(AcclimateError):
    """A server refused a client's request with this `status`, or did not answer it."""

    def __init__(self, detail: str, status: int | None = None, code: str | None = None) -> None:
        self.status, self.code = status, code or self.code
        self.answered: list[Prediction] = []
        """The first inputs' predictions, where `predict` has sent them in earlier requests."""
        super().__init__(f"HTTP {status}: {detail}" if status else detail)


def first_line(error: BaseException) -> str:
    """A dependency's message, cut down to fit inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")[:200]


def abridge(items: Sequence[str], shown: int = 5) -> str:
    """The first few, to fit inside a message."""
    hidden = len(items) - shown
    return "; ".join([*items[:shown], *[f"and {hidden} more"] * (hidden > 0)])
