"""Deletes the stored streams that have not been used for `--expire-days`."""

import contextlib
import logging
import threading
import time

from acclimate import AcclimateError
from acclimate.types import StreamKey
from acclimate_service.storage.pool import DurablePool
from acclimate_service.storage.summaries import read_summary

logger = logging.getLogger(__name__)


def expire_streams(pool: DurablePool, stopping: threading.Event) -> None:
    for owner in pool.owners:
        for name in pool.store.list_names(owner):
            if stopping.is_set():
                return
            key = StreamKey(owner, name)
            # Another server may hold it, or have deleted it.
            with pool.try_lock(key) as locked, contextlib.suppress(AcclimateError):
                if locked and key not in pool.streams:
                    _expire(pool, key)


def _expire(pool: DurablePool, key: StreamKey) -> None:
    summary, settings = read_summary(pool.store.summarise(key)), pool.settings
    if not (summary and summary.written):
        # Its age is unknown, and starts to count once it has been written again.
        pool.describe(key)
        pool.hand_over(key)
    elif time.time() - summary.written > 86_400 * (settings.expire_days or 0) and (
        settings.expire_labelled or not (summary.labels or summary.overrides)
    ):
        pool.store.delete(key, pool.holder)
        logger.info("An unused stream has expired.", extra={"stream": key.name})
