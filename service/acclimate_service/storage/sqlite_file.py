"""The SQLite file, and what keeps it usable when its disk is full or a page is damaged."""

import contextlib
import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from acclimate.errors import StateError, first_line
from acclimate_service.storage import LEASE_SECONDS, DiskFullError

logger = logging.getLogger(__name__)
FILE_NAME = "streams.sqlite"
_PAGE_BYTES, _MOST_RESERVED = 16_384, 8 << 20
_SECONDS_BETWEEN_REPAIRS = 60
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 67108864;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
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


class SqliteFile:
    """Even a deletion needs room for its log. A file beside the database holds that room."""

    def __init__(self, folder: Path) -> None:
        self.path, self._reserve = folder / FILE_NAME, folder / "reserve"
        self.repairs, self._repaired_at = 0, -float("inf")
        self._database: sqlite3.Connection | None = None
        self._lock = threading.RLock()

    @property
    def pages_per_step(self) -> int:
        """As many as a transaction can change within the reserve."""
        return max(2, self._measure_disk()[1] // (4 * _PAGE_BYTES))

    def transact[T](self, kind: str, work: Callable[[sqlite3.Connection], T]) -> T:
        def attempt() -> T:
            with (database := self._open()):
                database.execute(f"BEGIN {kind}")
                return work(database)

        with self._lock, self._translate_errors():
            try:
                return attempt()
            except sqlite3.DatabaseError as error:
                is_due = time.monotonic() - self._repaired_at > _SECONDS_BETWEEN_REPAIRS
                if not (is_due and "CORRUPT" in getattr(error, "sqlite_errorname", "")):
                    raise
            self._repair()
            return attempt()

    def check_room(self, size: int) -> None:
        """A write that fitted the log but not the database would leave no way to free either."""
        free, reserve = self._measure_disk()
        if free < 2 * size + reserve // 2:
            raise self._full()

    def shrink(self) -> bool:
        """Gives some unused pages back to the disk. False once there are none."""
        with self.spending_reserve():
            self._open().executescript(f"PRAGMA incremental_vacuum({self.pages_per_step})")
            return bool(self._open().execute("PRAGMA freelist_count").fetchone()[0])

    def empty_log(self) -> None:
        with self._lock, self._translate_errors():
            if self._open().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StateError(
                    f"Another program is reading {self.path}, so its log still holds erased data "
                    "until the next erasure or stop."
                )

    @contextlib.contextmanager
    def without_wiping(self) -> Iterator[None]:
        """To wipe freed pages takes room in the log, and `shrink` removes them anyway."""
        with self._lock, self._translate_errors():
            (database := self._open()).execute("PRAGMA secure_delete = FAST")
            try:
                yield
            finally:
                if database is self._database:
                    database.execute("PRAGMA secure_delete = ON")

    @contextlib.contextmanager
    def spending_reserve(self) -> Iterator[None]:
        with self._lock, self._translate_errors():
            free, size = self._measure_disk()
            if free < size:
                self._reserve.unlink(missing_ok=True)
            try:
                yield
            finally:
                with contextlib.suppress(OSError, sqlite3.Error):
                    if free < size and self._database:
                        self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                with contextlib.suppress(OSError):
                    if not self._reserve.exists() or self._reserve.stat().st_size < size:
                        self._reserve.write_bytes(bytes(size))

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def _open(self) -> sqlite3.Connection:
        if not self._database:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.spending_reserve():
                self._database = _connect(self.path)
                self._database.execute(f"PRAGMA wal_autocheckpoint = {self.pages_per_step}")
        return self._database

    def _repair(self) -> None:
        """Copies every row that can be read to a new file, which takes the old one's place."""
        old, self._repaired_at = self._open(), time.monotonic()
        copy, kept = (
            self.path.with_suffix(f".{end}") for end in ("new", f"{time.time():.0f}.damaged")
        )
        try:
            # It fails while another server has the file open, which would go on with the old one.
            old.executescript("PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE")
            copy.unlink(missing_ok=True)
            with contextlib.closing(_connect(copy)) as new, new:
                _copy_readable(old, new)
            kept.hardlink_to(self.path)
            copy.replace(self.path)
        except (sqlite3.Error, OSError) as error:
            raise StateError(
                f"{self.path} is damaged, and cannot be repaired ({first_line(error)}): that "
                "needs room for a copy, and no other server using it."
            ) from error
        finally:
            copy.unlink(missing_ok=True)
            self.close()
        self.repairs += 1
        logger.error("The store was damaged, and has been rebuilt. The old file is %s.", kept)

    def _measure_disk(self) -> tuple[int, int]:
        """Its free bytes, and those to hold in reserve."""
        disk = shutil.disk_usage(next(each for each in self.path.parents if each.exists()))
        return disk.free, min(_MOST_RESERVED, disk.total // 16)

    def _full(self) -> DiskFullError:
        return DiskFullError(
            f"The disk of {self.path} is full: free some of it, or delete a stream."
        )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            # SQLite often calls a full disk an I/O error.
            name, (free, reserve) = (
                getattr(error, "sqlite_errorname", "IOERR"),
                self._measure_disk(),
            )
            if free < reserve and any(each in name for each in ("FULL", "IOERR", "CANTOPEN")):
                raise self._full() from error
            raise StateError(f"Cannot use {self.path} ({first_line(error)}).") from error


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.touch(mode=0o600)
    database = sqlite3.connect(
        path, timeout=LEASE_SECONDS, isolation_level=None, check_same_thread=False
    )
    database.text_factory = lambda text: text.decode(errors="replace")
    try:
        return database.executescript(_SCHEMA).connection
    except sqlite3.Error:
        database.close()
        raise


def _copy_readable(old: sqlite3.Connection, new: sqlite3.Connection) -> None:
    def read(query: str, *values: object) -> Iterator[Any]:
        with contextlib.suppress(sqlite3.DatabaseError):
            yield from old.execute(query, values)

    new.execute("BEGIN")
    for (table,) in new.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        # A scan stops at a damaged page: so through the index, and from either end.
        scans = ("", "NOT INDEXED ORDER BY rowid", "NOT INDEXED ORDER BY rowid DESC")
        for id_ in sorted(
            {id_ for s in scans for (id_,) in read(f"SELECT rowid FROM {table} {s}")}
        ):
            for row in read(f"SELECT * FROM {table} WHERE rowid = ?", id_):
                new.execute(
                    f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(row))})", row
                )
    # The index still has the names of streams whose own rows are lost.
    new.executemany(
        "INSERT OR IGNORE INTO streams (id, owner, name, summary, written) "
        "SELECT ?1, ?2, ?3, '', 0 WHERE EXISTS (SELECT * FROM parts WHERE stream = ?1)",
        read("SELECT id, owner, name FROM streams INDEXED BY sqlite_autoindex_streams_1"),
    )
    # Those in memory are then written again, whole.
    new.execute("UPDATE streams SET version = version + 1")
