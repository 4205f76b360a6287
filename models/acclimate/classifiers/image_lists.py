"""Reads a CSV of images and their labels, in the forms that people save it in, row by row."""

import csv
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

import webencodings

from acclimate.classifiers.label_files import fold_heading, keep_filled, split_cells
from acclimate.classifiers.labels import Labels
from acclimate.errors import SettingError, first_line
from acclimate.imaging.locations import is_file, locate

SCORES_WANTED = "give a CSV with a column of its scores for each class, headed by the class's name"
_SUFFIXES = (".csv", ".tsv", ".txt")
# The clearest first. `name` is the file's here, not the class's.
_FILE_HEADINGS = (
    *("imagepath", "imgpath", "filepath", "path", "imagefile", "filename", "file"),
    *("imagename", "image", "img", "name"),
)
_LABEL_HEADINGS = (
    *("classname", "labelname", "label", "labels", "class", "target", "category"),
    *("classid", "labelid", "classindex", "labelindex", "classidx", "labelidx", "y"),
)
_SCORE_PREFIX = re.compile(r"^(logit|score|probability|prob|p)[_ :]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+.,\deE]+")
_ROWS_TRIED = 100
_LEAST_PROBABILITY = 1e-6

type Column = tuple[str, ...]


class Row(NamedTuple):
    path: Path
    label: str | None
    """As it is written."""
    logits: list[float] | None


def is_image_list(source: object) -> bool:
    return str(source).lower().endswith(_SUFFIXES)


def read_image_list(
    path: Path,
    labels: Literal["needed", "optional", "ignored"] = "needed",
    scores_of: Labels | None = None,
) -> Iterator[Row]:
    """With `scores_of`, also reads the columns that those classes head, if all are there."""
    try:
        with path.open("rb") as file, tempfile.TemporaryFile("w+", encoding="utf-8") as text:
            text.writelines(webencodings.iter_decode(file, "utf-8", "strict")[0])
            text.seek(0)
            lines = list(islice(keep_filled(text), _ROWS_TRIED))
            delimiter = max("\t;, ", key=lambda d: sum(len(r) > 1 for r in split_cells(lines, d)))
            if delimiter == " " and any(is_file(path.parent / each.strip()) for each in lines):
                delimiter = "\t"
            layout = _Layout(list(split_cells(lines, delimiter)), path.parent, labels, scores_of)
            text.seek(0)
            rows = split_cells(keep_filled(text), delimiter)
            yield from map(layout.read, islice(rows, layout.has_header, None))
    except (OSError, ValueError, csv.Error) as error:
        why = (
            "it is not UTF-8: save it as CSV UTF-8"
            if isinstance(error, UnicodeError)
            else first_line(error)
        )
        raise SettingError(
            f"Cannot read {path} as a list of images ({why}): give class folders, or a CSV with "
            "the columns `path` and `label`, whose paths start from the CSV's own folder."
        ) from error


class _Layout:
    """Which column holds what, as the first rows show it."""

    def __init__(
        self, rows: Sequence[Sequence[str]], folder: Path, labels: str, scores_of: Labels | None
    ) -> None:
        if not rows:
            raise ValueError("it is empty")
        self._folder, self._width = folder, len(rows[0])
        columns = dict(enumerate(zip_longest(*map(self._check_width, rows), fillvalue="")))
        # Under an empty first cell are pandas's row numbers.
        columns = {at: each for at, each in columns.items() if any(each) and (at or each[0])}
        found = {at: each for at, each in columns.items() if any(map(self._is_file, each))}
        if not found:
            raise ValueError(f"no column names files that exist, in rows such as {rows[-1]}")
        self._file = _choose(found, _FILE_HEADINGS, "paths")
        first = rows[0][self._file]
        # A first row whose file is missing must not pass for a header.
        is_named = bool(PurePath(first).suffix) and fold_heading(first) not in _FILE_HEADINGS
        self.has_header = not (is_named or self._is_file(first))
        self._scores = _find_scores(rows[0], scores_of) if scores_of and self.has_header else []
        others = {at: each for at, each in columns.items() if at not in (*found, *self._scores)}
        # Several unnamed columns of numbers are scores.
        is_clear = len(others) == 1 or any(
            fold_heading(c[0]) in _LABEL_HEADINGS for c in others.values()
        )
        is_scored = all(_NUMBER.fullmatch(cell) for each in others.values() for cell in each[1:])
        is_labelled = labels == "needed" or (labels == "optional" and (is_clear or not is_scored))
        self._label = _choose(others, _LABEL_HEADINGS, "labels") if is_labelled else None

    def read(self, row: Sequence[str]) -> Row:
        cells = [*self._check_width(row), *[""] * self._width]
        file, label = cells[self._file], None if self._label is None else cells[self._label]
        if not file or label == "":
            raise ValueError(f"the row of {file or label!r} has no {'label' if file else 'path'}")
        logits = _read_logits(cells[at] for at in self._scores) if self._scores else None
        return Row(self._locate(file), label, logits)

    def _check_width(self, row: Sequence[str]) -> Sequence[str]:
        if any(row[self._width :]):
            raise ValueError(f"the row of {row[0]!r} has more cells than the first: use quotes")
        return row

    def _locate(self, cell: str) -> Path:
        return locate(cell) if "://" in cell else self._folder / cell.replace("\\", "/")

    def _is_file(self, cell: str) -> bool:
        """A URL is not tried, since its column may not be the one in use."""
        return "://" in cell or (bool(cell) and is_file(self._locate(cell)))


def _choose(columns: dict[int, Column], headings: Sequence[str], content: str) -> int:
    headed = [at for word in headings for at, c in columns.items() if fold_heading(c[0]) == word]
    if not headed and len(columns) != 1:
        raise ValueError(f"{'more than one' if columns else 'no'} column could hold the {content}")
    return (headed or list(columns))[0]


def _find_scores(headings: Sequence[str], labels: Labels) -> list[int]:
    columns = {
        index: at
        for at, heading in enumerate(headings)
        for index in labels.find_name(heading) or labels.find_name(_SCORE_PREFIX.sub("", heading))
    }
    return [columns[index] for index in range(len(labels))] if len(columns) == len(labels) else []


def _read_logits(cells: Iterable[str]) -> list[float]:
    """From logits or probabilities, with a decimal point or comma."""
    scores = [float(cell.replace(",", ".")) for cell in cells]
    if min(scores) >= 0 and math.isclose(sum(scores), 1, abs_tol=0.03):
        return [math.log(each or _LEAST_PROBABILITY) for each in scores]
    return scores
