"""The embedded store, with a way to break it. `RedisServer` is its twin."""

import sqlite3
from contextlib import closing, contextmanager

from acclimate.types import StreamKey
from acclimate_service.storage.opening import open_store


def read_parts(backend, name="default"):
    with closing(open_store(backend.address)) as store:
        return store.read(StreamKey("", name))[1]


class Folder:
    def __init__(self, root):
        self.address = str(root / "state")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    @contextmanager
    def broken(self):
        """It can be read but not written, as on a full disk."""
        tables = ("holders", "streams", "parts", "shadows")
        with closing(sqlite3.connect(f"{self.address}/streams.sqlite")) as database:
            for table in tables:
                database.execute(
                    f"CREATE TRIGGER full_{table} BEFORE INSERT ON {table} "
                    "BEGIN SELECT RAISE(ABORT, 'disk is full'); END"
                )
            yield
            for table in tables:
                database.execute(f"DROP TRIGGER full_{table}")
