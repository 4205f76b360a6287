"""The embedded store: one SQLite file in a folder."""

import contextlib
import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from acclimate import StateError
from acclimate.types import StreamKey
from acclimate_service.storage import (
    LEASE_SECONDS,
    TOMBSTONE_SECONDS,
    DiskFullError,
    LeaseHeldError,
    LeaseLostError,
    OutOfStepError,
    Store,
    Write,
)
from acclimate_service.storage.sqlite_file import SqliteFile

_STREAM = "streams WHERE owner = ? AND name = ?"
_EXPIRED = "streams WHERE summary IS NULL AND written < ?"


class SqliteStore(Store):
    def __init__(self, address: str) -> None:
        self._file = SqliteFile(Path(address).expanduser().absolute())
        with contextlib.suppress(DiskFullError):
            self.ping()

    def __str__(self) -> str:
        return str(self._file.path.parent)

    def claim(self, identity: str) -> str:
        return self._claim("identity", identity)

    def claim_class_names(self, names: str) -> str:
        return self._claim("class_names", names)

    def read_claims(self) -> tuple[str | None, str | None]:
        query = "SELECT (SELECT value FROM identity), (SELECT value FROM class_names)"
        return tuple(self._select(query)[0])

    def ping(self) -> str:
        return f"{self._select('SELECT value FROM identity')} {self._file.repairs}"

    def renew(self, holder: str, seconds: float = LEASE_SECONDS) -> None:
        long_ago = time.time() - TOMBSTONE_SECONDS
        self._change(
            ("REPLACE INTO holders VALUES (?, ?)", holder, time.time() + seconds),
            ("DELETE FROM holders WHERE expires < ?", long_ago),
            # A crash can interrupt a deletion.
            (f"DELETE FROM parts WHERE stream IN (SELECT id FROM {_EXPIRED})", long_ago),
            (f"DELETE FROM {_EXPIRED}", long_ago),
        )

    def acquire(self, key: StreamKey, holder: str) -> None:
        self._file.transact("IMMEDIATE", partial(_acquire, key, holder))

    def release(self, key: StreamKey, holder: str) -> None:
        query = "UPDATE streams SET holder = NULL WHERE owner = ? AND name = ? AND holder = ?"
        self._change((query, *key, holder))

    def read(self, key: StreamKey) -> tuple[int, dict[str, bytes]]:
        return self._file.transact("DEFERRED", partial(_read, key))

    def write(self, key: StreamKey, holder: str, write: Write) -> int:
        if write.parts:
            self._file.check_room(sum(len(content or b"") for content in write.parts.values()))
        return self._file.transact("IMMEDIATE", partial(_write, key, holder, write))

    def delete(self, key: StreamKey, holder: str) -> None:
        """The stream is gone at once. Its parts follow in steps that a full disk has room for."""
        with self._file.spending_reserve():
            super().delete(key, holder)
        query = (
            "DELETE FROM parts WHERE rowid IN (SELECT rowid FROM parts WHERE stream = "
            f"(SELECT id FROM {_STREAM} AND summary IS NULL) LIMIT {self._file.pages_per_step})"
        )
        with contextlib.suppress(StateError):
            while True:
                with self._file.spending_reserve(), self._file.without_wiping():
                    if not self._change((query, *key)):
                        break
            while self._file.shrink():
                pass

    def scrub(self) -> None:
        self._file.empty_log()

    def list_owners(self) -> list[str]:
        return [owner for (owner,) in self._select("SELECT DISTINCT owner FROM streams")]

    def list_names(self, owner: str) -> list[str]:
        query = "SELECT name FROM streams WHERE owner = ? AND summary IS NOT NULL"
        return [name for (name,) in self._select(query, owner)]

    def read_summaries(self, owner: str, names: Sequence[str]) -> dict[str, str]:
        query = (
            "SELECT name, summary FROM streams WHERE owner = ? AND summary IS NOT NULL "
            "AND name IN (SELECT value FROM json_each(?))"
        )
        return dict(self._select(query, owner, json.dumps(names)))

    def read_shadows(self) -> dict[str, bool]:
        return {owner: bool(on) for owner, on in self._select("SELECT * FROM shadows")}

    def write_shadow(self, owner: str, shadow: bool | None) -> None:
        if shadow is None:
            self._change(("DELETE FROM shadows WHERE owner = ?", owner))
        else:
            self._change(("REPLACE INTO shadows VALUES (?, ?)", owner, shadow))

    def count(self) -> int:
        return self._count("TRUE")

    def count_owned(self, owner: str) -> int:
        return self._count("owner = ?1", owner)

    def measure_bytes(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self._select(query)[0][0])

    def close(self) -> None:
        self._file.close()

    def _claim(self, table: str, value: str) -> str:
        query = f"SELECT value FROM {table}"
        if not self._select(query):
            self._change((f"INSERT INTO {table} SELECT ? WHERE NOT EXISTS ({query})", value))
        return str(self._select(query)[0][0])

    def _count(self, condition: str, *values: object) -> int:
        """From the indices alone: the rows are long."""
        deleted = (
            f"SELECT count(*) FROM streams INDEXED BY deleted WHERE summary IS NULL AND {condition}"
        )
        query = f"SELECT count(*) - ({deleted}) FROM streams WHERE {condition}"
        return int(self._select(query, *values)[0][0])

    def _select(self, query: str, *values: object) -> list[Any]:
        return self._file.transact("DEFERRED", lambda d: d.execute(query, values).fetchall())

    def _change(self, *statements: tuple[Any, ...]) -> int:
        """Each is a query and its values. Returns the number of rows changed."""
        return self._file.transact(
            "IMMEDIATE", lambda d: sum(d.execute(each[0], each[1:]).rowcount for each in statements)
        )


def _acquire(key: StreamKey, holder: str, database: Connection) -> None:
    other = database.execute(
        f"SELECT expires FROM holders JOIN {_STREAM} "
        "AND holders.holder = streams.holder AND holders.holder != ?",
        [*key, holder],
    ).fetchone()
    # A lease that ends later than any can is from before the clock was set back.
    if other and 0 < (left := other[0] - time.time()) <= LEASE_SECONDS:
        raise LeaseHeldError(left)
    database.execute("REPLACE INTO holders VALUES (?, ?)", [holder, time.time() + LEASE_SECONDS])
    _hold(key, holder, database)


def _read(key: StreamKey, database: Connection) -> tuple[int, dict[str, bytes]]:
    query = f"SELECT iif(summary IS NULL, NULL, id), version FROM {_STREAM}"
    id_, version = database.execute(query, key).fetchone() or (None, 0)
    return version, dict(
        database.execute("SELECT part, content FROM parts WHERE stream = ?", [id_])
    )


def _write(key: StreamKey, holder: str, write: Write, database: Connection) -> int:
    found = database.execute(f"SELECT holder, version FROM {_STREAM}", key).fetchone()
    held_by, version = found or (holder, 0)
    if held_by != holder:
        raise LeaseLostError
    if write.base not in (None, version):
        raise OutOfStepError
    id_ = _hold(key, holder, database)
    if write.base is None and write.summary is not None:
        database.execute("DELETE FROM parts WHERE stream = ?", [id_])
    database.executemany(
        "DELETE FROM parts WHERE stream = ? AND part = ?",
        [(id_, part) for part, content in write.parts.items() if content is None],
    )
    database.executemany(
        "INSERT INTO parts VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET content = excluded.content",
        [(id_, *pair) for pair in write.parts.items() if pair[1] is not None],
    )
    query = "UPDATE streams SET version = ?, summary = ? WHERE id = ?"
    database.execute(query, [version + 1, write.summary, id_])
    return int(version) + 1


def _hold(key: StreamKey, holder: str, database: Connection) -> int:
    rows = database.execute(
        "INSERT INTO streams (owner, name, holder, written) VALUES (?, ?, ?, ?) ON CONFLICT DO "
        "UPDATE SET holder = excluded.holder, written = excluded.written RETURNING id",
        [*key, holder, time.time()],
    )
    return int(rows.fetchall()[0][0])
