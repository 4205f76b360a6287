"""The files of one `acclimate predict`, and their answers. They wait on disk, however many."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from acclimate import SettingError

_LINE_START = b'{"file": '


class Task(NamedTuple):
    number: int
    file: str
    logits: list[float] | None


class Job:
    def __init__(self) -> None:
        # With no name, it is a temporary file.
        self._database = sqlite3.connect("")
        self._database.executescript(
            "CREATE TABLE tasks (source, place, shuffled, file, logits, answer);"
            "CREATE TABLE done (file PRIMARY KEY) WITHOUT ROWID;"
        )
        self._sources = 0

    def close(self) -> None:
        self._database.close()

    def add(self, files: Iterable[tuple[str, list[float] | None]], *, by_name: bool) -> int:
        """Returns their count. Their answers are listed by name, or else in this order."""
        self._sources += 1
        rows = (
            (
                self._sources,
                _encode(file).replace(b"/", b"\0") if by_name else at,
                hashlib.sha256(_encode(file)).digest()[:8],
                _encode(file),
                json.dumps(logits),
            )
            for at, (file, logits) in enumerate(files)
        )
        query = "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, NULL)"
        return self._database.executemany(query, rows).rowcount

    def resume(self, path: Path) -> int:
        """Leaves out the files that have an answer there, and returns how many have."""
        with path.open("ab+") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    # The last run was killed while it wrote this.
                    file.truncate(file.tell() - len(line))
                    break
                try:
                    name = _encode(json.loads(line)["file"])
                except AttributeError, LookupError, TypeError, ValueError:
                    raise SettingError(
                        f"Line {number} of {path} is no answer of `acclimate predict`: "
                        "give another --out."
                    ) from None
                self._database.execute("INSERT OR IGNORE INTO done VALUES (?)", [name])
        return self._database.execute("DELETE FROM tasks WHERE file IN done").rowcount

    def is_done(self, file: str) -> bool:
        return bool(self._ask("SELECT count(*) FROM done WHERE file = ?", _encode(file)))

    def count(self) -> int:
        return int(self._ask("SELECT count(*) FROM tasks"))

    def measure_longest_name(self) -> int:
        return int(self._ask("SELECT max(length(CAST(file AS TEXT))) FROM tasks") or 0)

    def list_tasks(self, *, shuffled: bool) -> Iterator[Task]:
        order = "shuffled" if shuffled else "source, place"
        query = f"SELECT rowid, file, logits FROM tasks ORDER BY {order}"
        for number, file, logits in self._database.execute(query):
            yield Task(number, file.decode(errors="surrogatepass"), json.loads(logits))

    def note_answer(self, number: int, text: str) -> None:
        self._database.execute("UPDATE tasks SET answer = ? WHERE rowid = ?", [text, number])

    def list_answers(self) -> Iterator[str]:
        query = "SELECT answer FROM tasks WHERE answer IS NOT NULL ORDER BY source, place"
        return (text for (text,) in self._database.execute(query))

    def _ask(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()[0]


def _encode(file: str) -> bytes:
    """A file's name need not be valid text."""
    return file.encode(errors="surrogatepass")
