"""What one request, and all of them together, may ask of the server."""

from dataclasses import dataclass

MAX_IMAGES = 512
# Of a form or a JSON list. Well past the limit on images, whose refusal is the clearer one.
MAX_PARTS = 10_000
MAX_REQUEST_PIXELS = 4_000_000_000
MAX_JSON_DEPTH = 16
MAX_CONTROL_BODY_MB = 1
SECONDS_FOR_EACH_MB = 10
RETRY_AFTER_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Those that an operator can set."""

    max_body_mb: int = 1024
    max_queued_mb: int = 2048
    max_queue: int = 1024
    body_seconds: float = 30
    keep_alive_seconds: int = 620
    """Longer than load balancers reuse a connection: 60 s at AWS, and 600 s at Google."""
