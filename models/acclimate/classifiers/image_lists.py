"""Reads a CSV of images and their labels, in the forms that people save it in."""

import csv
import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from acclimate.classifiers.label_files import fold_heading, keep_filled, read_text, split_cells
from acclimate.errors import SettingError, first_line

# The clearest first. `name` is the file's here, not the class's.
_FILE_HEADINGS = (
    *("imagepath", "imgpath", "filepath", "path", "imagefile", "filename", "file"),
    *("imagename", "image", "img", "name"),
)
_LABEL_HEADINGS = (
    *("classname", "labelname", "label", "labels", "class", "target", "category"),
    *("classid", "labelid", "classindex", "labelindex", "classidx", "labelidx", "y"),
)
_ROWS_TRIED = 100


def read_image_list(path: Path) -> tuple[list[Path], list[str]]:
    """Each row's file, and its label as it is written."""
    try:
        return _read_rows(_split(keep_filled(read_text(path).splitlines())), path.parent)
    except (OSError, ValueError, csv.Error) as error:
        why = "it is not UTF-8 text" if isinstance(error, UnicodeError) else first_line(error)
        raise SettingError(
            f"Cannot read the reference {path} ({why}): give class folders, or a CSV with the "
            "columns `path` and `label`, whose paths start from the CSV's own folder."
        ) from error


def _split(lines: Sequence[str]) -> list[list[str]]:
    tables = (split_cells(lines, delimiter) for delimiter in "\t;, ")
    rows = max(tables, key=lambda table: sum(len(row) > 1 for row in table))
    if not rows:
        raise ValueError("it is empty")
    for row in rows:
        if any(row[len(rows[0]) :]):
            raise ValueError(f"the row of {row[0]!r} has more cells than the first: use quotes")
    return rows


def _read_rows(rows: Sequence[Sequence[str]], folder: Path) -> tuple[list[Path], list[str]]:
    def locate(cell: str) -> Path:
        return folder / cell.replace("\\", "/")

    def is_file(cell: str) -> bool:
        # Path's own raises on a cell that is too long for a name.
        return os.path.isfile(locate(cell))  # noqa: PTH113

    # Under an empty first cell are pandas's row numbers.
    columns = list(filter(any, list(zip_longest(*rows, fillvalue=""))[not rows[0][0] :]))
    if not (found := [each for each in columns if any(map(is_file, each[:_ROWS_TRIED]))]):
        raise ValueError(f"no column names files that exist; its last row is {rows[-1]}")
    files = _choose(found, _FILE_HEADINGS, "paths")
    labels = _choose([each for each in columns if each not in found], _LABEL_HEADINGS, "labels")
    # A first row whose file is missing must not pass for a header.
    is_named = bool(Path(files[0]).suffix) and fold_heading(files[0]) not in _FILE_HEADINGS
    first = 0 if is_named or is_file(files[0]) else 1
    for file, label in zip(files[first:], labels[first:], strict=True):
        if not (file and label):
            raise ValueError(f"the row of {file or label!r} has no {'label' if file else 'path'}")
    return list(map(locate, files[first:])), list(labels[first:])


def _choose(
    columns: Sequence[tuple[str, ...]], headings: Sequence[str], content: str
) -> tuple[str, ...]:
    headed = [each for word in headings for each in columns if fold_heading(each[0]) == word]
    if not headed and len(columns) != 1:
        raise ValueError(f"{'more than one' if columns else 'no'} column could hold the {content}")
    return (headed or columns)[0]
