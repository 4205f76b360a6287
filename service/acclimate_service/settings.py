"""A server's settings, and the limits on a request that cannot be set."""

from dataclasses import dataclass

from acclimate.options import Options, setting

MAX_IMAGES = 512
# Of a form or a JSON list. Well past the limit on images, whose refusal is the clearer one.
MAX_PARTS = 10_000
MAX_REQUEST_PIXELS = 4_000_000_000
MAX_JSON_DEPTH = 16
MAX_CONTROL_BODY_MB = 1
SECONDS_FOR_EACH_MB = 10
RETRY_AFTER_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on. 0 picks a free one.", low=0, high=65535)
    api_key: str | None = setting(
        None, "The bearer token. Prefer ACCLIMATE_API_KEY.", metavar="KEY"
    )
    api_keys: str | None = setting(
        None, "Named keys, each with its own streams.", metavar="NAME:KEY,..."
    )
    allow_open: bool = setting(False, "Serve beyond loopback with no API key.")
    state: str | None = setting(
        None,
        "Where streams are stored. By default, your state folder.",
        metavar="DIR|redis://...|none",
    )
    max_store_mb: int | None = setting(
        None, "Refuse new streams while the store is over this many MiB.", kind=int, low=1
    )
    expire_days: float | None = setting(
        None, "Delete streams that have been unused for this long.", kind=float, low=1e-6
    )
    expire_labelled: bool = setting(
        False, "Also expire streams that have labels or settings of their own."
    )
    max_queue: int = setting(1024, "Reply with 429 while this many images are waiting.", low=1)
    max_queued_mb: int = setting(2048, "Reply with 429 while this many MiB are waiting.", low=1)
    max_body_mb: int = setting(1024, "The largest request, in MiB.", low=1)
    body_seconds: float = setting(
        30.0, "How long a client may pause while it sends a request.", low=1e-3
    )
    # Longer than load balancers reuse a connection: 60 s at AWS, and 600 s at Google.
    keep_alive_seconds: int = setting(620, "How long an idle connection stays open.", low=1)
    stream_series: int = setting(20, "How many streams get series of their own in /metrics.", low=0)
    log_level: str = setting("info", choices=("debug", "info", "warning"))
