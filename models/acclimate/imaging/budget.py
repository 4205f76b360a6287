"""One bound on the memory of all decoding, however many threads there are."""

import contextlib
import threading
from collections.abc import Iterator


class MemoryBudget:
    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._turn, self._freed = threading.Lock(), threading.Condition()

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Waits for room. What is larger than the whole budget runs alone."""
        size = min(size, self._size)
        # One waits at a time, or small images would keep a large one waiting for ever.
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._freed:
                self._free += size
                self._freed.notify()
