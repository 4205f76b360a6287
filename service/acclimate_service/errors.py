"""The service's own errors, and the HTTP status that each error means."""

from acclimate.errors import (
    AcclimateError,
    FeedbackError,
    ImageError,
    LabelError,
    ModelError,
    SettingError,
    TooManyStreamsError,
    UnknownStreamError,
)


class BadRequestError(AcclimateError):
    """The body is not in a form that the route takes."""


class TooLargeError(AcclimateError):
    """One request asks for more than a limit allows."""


class OverloadedError(AcclimateError):
    """The queue is full."""


class InferenceError(AcclimateError):
    """The models failed on a request that was in order."""


STATUSES: dict[type[AcclimateError], int] = {
    BadRequestError: 400,
    UnknownStreamError: 404,
    TooManyStreamsError: 409,
    TooLargeError: 413,
    FeedbackError: 422,
    ImageError: 422,
    LabelError: 422,
    SettingError: 422,
    OverloadedError: 429,
    ModelError: 500,
    InferenceError: 500,
}
