"""The embedded store: one SQLite file in a folder."""

import contextlib
import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from acclimate.errors import StateError, first_line
from acclimate.options import StreamKey
from acclimate_service.storage import (
    LEASE_SECONDS,
    TOMBSTONE_SECONDS,
    LeaseHeldError,
    LeaseLostError,
    OutOfStepError,
    Store,
    Write,
)

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 67108864;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS identity (value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS class_names (value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS shadows (owner TEXT PRIMARY KEY, shadow INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS holders (holder TEXT PRIMARY KEY, expires REAL NOT NULL);
CREATE TABLE IF NOT EXISTS streams (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, name TEXT NOT NULL, holder TEXT,
    version INTEGER NOT NULL DEFAULT 0, summary TEXT, written REAL NOT NULL, UNIQUE (owner, name));
CREATE INDEX IF NOT EXISTS deleted ON streams (written) WHERE summary IS NULL;
CREATE TABLE IF NOT EXISTS parts (
    stream INTEGER NOT NULL, part TEXT NOT NULL, content BLOB NOT NULL, PRIMARY KEY (stream, part));
"""
_STREAM = "streams WHERE owner = ? AND name = ?"


class SqliteStore(Store):
    def __init__(self, address: str) -> None:
        self._path = Path(address).expanduser() / "streams.sqlite"
        self._lock = threading.Lock()
        with self._translate_errors():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            self._database = sqlite3.connect(
                self._path, timeout=LEASE_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._database.executescript(_SCHEMA)
            except sqlite3.Error:
                self._database.close()
                raise

    def __str__(self) -> str:
        return str(self._path.parent)

    def claim(self, identity: str) -> str:
        return self._claim("identity", identity)

    def claim_class_names(self, names: str) -> str:
        return self._claim("class_names", names)

    def ping(self) -> str:
        with self._transaction("DEFERRED") as database:
            return str(database.execute("SELECT value FROM identity").fetchone())

    def renew(self, holder: str, seconds: float = LEASE_SECONDS) -> None:
        with self._transaction() as database:
            _renew(database, holder, seconds)
            long_ago = [time.time() - TOMBSTONE_SECONDS]
            database.execute("DELETE FROM holders WHERE expires < ?", long_ago)
            database.execute("DELETE FROM streams WHERE summary IS NULL AND written < ?", long_ago)

    def acquire(self, key: StreamKey, holder: str) -> None:
        with self._transaction() as database:
            other = database.execute(
                f"SELECT expires FROM holders JOIN {_STREAM} "
                "AND holders.holder = streams.holder AND holders.holder != ?",
                [*key, holder],
            ).fetchone()
            # A lease that ends later than any can is from before the clock was set back.
            if other and 0 < (left := other[0] - time.time()) <= LEASE_SECONDS:
                raise LeaseHeldError(left)
            _renew(database, holder, LEASE_SECONDS)
            _hold(database, key, holder)

    def release(self, key: StreamKey, holder: str) -> None:
        with self._transaction() as database:
            database.execute(
                "UPDATE streams SET holder = NULL WHERE owner = ? AND name = ? AND holder = ?",
                [*key, holder],
            )

    def read(self, key: StreamKey) -> tuple[int, dict[str, bytes]]:
        with self._transaction("DEFERRED") as database:
            found = database.execute(f"SELECT id, version FROM {_STREAM}", key).fetchone()
            id_, version = found or (None, 0)
            parts = database.execute("SELECT part, content FROM parts WHERE stream = ?", [id_])
            return version, dict(parts)

    def write(self, key: StreamKey, holder: str, write: Write) -> int:
        with self._transaction() as database:
            found = database.execute(f"SELECT holder, version FROM {_STREAM}", key).fetchone()
            held_by, version = found or (holder, 0)
            if held_by != holder:
                raise LeaseLostError
            if write.base not in (None, version):
                raise OutOfStepError
            id_ = _hold(database, key, holder)
            if write.base is None:
                database.execute("DELETE FROM parts WHERE stream = ?", [id_])
            database.executemany(
                "DELETE FROM parts WHERE stream = ? AND part = ?",
                [(id_, part) for part, content in write.parts.items() if content is None],
            )
            database.executemany(
                "INSERT INTO parts VALUES (?, ?, ?) "
                "ON CONFLICT DO UPDATE SET content = excluded.content",
                [(id_, *pair) for pair in write.parts.items() if pair[1] is not None],
            )
            database.execute(
                "UPDATE streams SET version = ?, summary = ? WHERE id = ?",
                [version + 1, write.summary, id_],
            )
            return int(version) + 1

    def list_names(self, owner: str) -> list[str]:
        with self._transaction("DEFERRED") as database:
            query = "SELECT name FROM streams WHERE owner = ? AND summary IS NOT NULL"
            return [name for (name,) in database.execute(query, [owner])]

    def read_summaries(self, owner: str, names: Sequence[str]) -> dict[str, str]:
        with self._transaction("DEFERRED") as database:
            query = (
                "SELECT name, summary FROM streams WHERE owner = ? AND summary IS NOT NULL "
                "AND name IN (SELECT value FROM json_each(?))"
            )
            return dict(database.execute(query, [owner, json.dumps(names)]))

    def read_shadows(self) -> dict[str, bool]:
        with self._transaction("DEFERRED") as database:
            return {owner: bool(on) for owner, on in database.execute("SELECT * FROM shadows")}

    def write_shadow(self, owner: str, shadow: bool | None) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM shadows WHERE owner = ?", [owner])
            if shadow is not None:
                database.execute("INSERT INTO shadows VALUES (?, ?)", [owner, shadow])

    def count(self) -> int:
        with self._transaction("DEFERRED") as database:
            deleted = "SELECT count(*) FROM streams WHERE summary IS NULL"
            query = f"SELECT (SELECT count(*) FROM streams) - ({deleted})"
            return int(database.execute(query).fetchone()[0])

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _claim(self, table: str, value: str) -> str:
        with self._transaction() as database:
            if stored := database.execute(f"SELECT value FROM {table}").fetchone():
                return str(stored[0])
            database.execute(f"INSERT INTO {table} VALUES (?)", [value])
            return value

    @contextlib.contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._lock, self._translate_errors(), self._database:
            self._database.execute(f"BEGIN {kind}")
            yield self._database

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StateError(f"Cannot use {self._path} ({first_line(error)}).") from error


def _renew(database: sqlite3.Connection, holder: str, seconds: float) -> None:
    database.execute("REPLACE INTO holders VALUES (?, ?)", [holder, time.time() + seconds])


def _hold(database: sqlite3.Connection, key: StreamKey, holder: str) -> int:
    rows = database.execute(
        "INSERT INTO streams (owner, name, holder, written) VALUES (?, ?, ?, ?) ON CONFLICT DO "
        "UPDATE SET holder = excluded.holder, written = excluded.written RETURNING id",
        [*key, holder, time.time()],
    )
    return int(rows.fetchall()[0][0])
