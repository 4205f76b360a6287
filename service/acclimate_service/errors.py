"""The service's own errors."""

from acclimate import AcclimateError


class BadRequestError(AcclimateError):
    """The body is not in a form that the route takes."""

    code = "bad_request"


class TooLargeError(AcclimateError):
    """One request asks for more than a limit allows."""

    code = "too_large"


class OverloadedError(AcclimateError):
    """The queue is full."""

    code = "overloaded"
