"""Admits images to the queue, or refuses them at once."""

import contextlib
from collections.abc import Iterator

from acclimate.options import NO_LEARNER, Quota
from acclimate.streams import StreamPool
from acclimate.types import StreamKey
from acclimate_service.errors import OverloadedError, TooLargeError
from acclimate_service.settings import MAX_IMAGES


class Admission:
    """Only for the event loop's thread."""

    def __init__(self, pool: StreamPool, max_queue: int) -> None:
        self._pool = pool
        self.waiting = Quota(max_queue, pool.owners)
        self._learning = Quota(max_queue // 2, pool.owners)

    def check_room(self, key: StreamKey, images: int) -> list[Quota]:
        """Returns the quotas that they count against. An owner can always have one request."""
        if images > MAX_IMAGES:
            raise TooLargeError(f"{images} images are over the limit of {MAX_IMAGES} per request.")
        quotas = {self.waiting: "waiting images"}
        if self._pool.peek_settings(key).learner != NO_LEARNER:
            quotas[self._learning] = "images waiting for learners"
        for quota, unit in quotas.items():
            if quota.used[key.owner] and not quota.allows(key.owner, images):
                raise OverloadedError(f"{quota.describe(unit)}.")
        return list(quotas)

    @contextlib.contextmanager
    def admit(self, key: StreamKey, images: int) -> Iterator[None]:
        for quota in (quotas := self.check_room(key, images)):
            quota.used[key.owner] += images
        try:
            yield
        finally:
            for quota in quotas:
                quota.used[key.owner] -= images
