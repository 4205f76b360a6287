"""Reads class names in the forms that people keep them in, and puts them in the outputs' order."""

import ast
import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import yaml

from acclimate.errors import ModelError, first_line

_MAX_BYTES = 32 << 20
# Where a config keeps them.
_KEYS = ("id2label", "label_names", "names", "class_names", "classes", "labels", "class_to_idx")
# The clearest first, since a table can have `label` for the index beside `name`.
_HEADINGS = (
    *("classname", "labelname", "displayname", "name", "classnames", "names"),
    *("label", "class", "category", "labels", "classes", "categories"),
)
_COUNT = re.compile(r"count|images|samples|total|freq|support|weight|size")
_INDEX = re.compile(r"\d{1,9}(\.0)?")
_INDEX_FIRST = re.compile(
    r"""[\["']?(?P<index>\d{1,9})[\]"']?(\s*(->|=>|[:=|)])\s*|\.?\s+(-\s+)?)(?P<name>\S.*)"""
)
_INDEX_LAST = re.compile(r"(?P<name>.*[^\s:=|])[\s:=|]+(?P<index>\d{1,9})")
# ImageNet has two classes named crane, but "1 star", "2 stars", "3 stars" are whole names.
_LEAST_DISTINCT = 0.9


def read_names(given: object, classes: int | None) -> list[str]:
    """From a file's path, a list of names, or a mapping between names and indices.

    `classes` is None where only the labels say how many there are.
    """
    try:
        if isinstance(given, str | os.PathLike):
            return _read_file(Path(given).expanduser(), classes)
        return _read_value(given)
    except (OSError, ValueError, TypeError, RecursionError, csv.Error, yaml.YAMLError) as error:
        where = f"file {given}" if isinstance(given, str | os.PathLike) else "given"
        raise ModelError(
            f"Cannot read the labels {where} ({first_line(error)}): give the class names in the "
            "order of the model's outputs, one per line in UTF-8 text, or as a JSON list."
        ) from error


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
    return path.read_text(encoding="utf-8-sig")


def keep_filled(lines: Iterable[str]) -> Iterator[str]:
    """Without the empty rows and the `sep=` line that spreadsheets write."""
    return (line for line in lines if line.strip(",;\t \n") and not re.fullmatch("sep=.\n?", line))


def split_cells(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in rows)


def _read_file(path: Path, classes: int | None) -> list[str]:
    text = _read_text(path).strip()
    if path.suffix.lower() in (".yaml", ".yml"):
        # All as text, or the class "no" would become False.
        return _read_value(yaml.load(text, yaml.BaseLoader))
    if re.match(r"""\{|\[\s*["'{\[]|\[[\d\s,]*\]$""", text):
        return _read_value(_parse_literal(text))
    if re.fullmatch(r"\[[^\[\]]*,[^\[\]]*\]", text):
        return _read_value(yaml.load(text, yaml.BaseLoader))
    lines = [line.strip() for line in text.splitlines()]
    filled = list(keep_filled(lines))
    if names := _read_table(filled, classes) or _read_numbered(filled):
        return names
    _check_plain(filled, is_csv := path.suffix.lower() == ".csv")
    if "" in lines:
        raise ValueError(f"line {lines.index('') + 1} is blank")
    return [_unquote(line.rstrip(",;")) for line in filled] if is_csv else lines


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text)
        except SyntaxError, ValueError, MemoryError:
            raise error from None


def _read_value(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        if keys := [key for key in _KEYS if isinstance(value.get(key), Mapping | list)]:
            return _read_value(value[keys[0]])
        # torchvision's and Keras's ImageNet index gives a WordNet id, and then the name.
        values = [each[-1] if isinstance(each, list) and each else each for each in value.values()]
        return _order_either_way(list(value), values)
    if isinstance(value, Set | str) or not isinstance(value, Iterable):
        raise ValueError("it is not a list")
    items = list(value)
    if items and all(isinstance(each, Mapping) for each in items):
        rows = [[str(each.get(key, "")) for key in items[0]] for each in items]
        return _read_rows([list(items[0]), *rows], len(items)) or _refuse_columns()
    return list(map(_as_name, items))


def _read_table(lines: Sequence[str], classes: int | None) -> list[str] | None:
    for delimiter in "\t;,":
        rows = list(split_cells(lines, delimiter))
        if len(rows) == 1 and len(rows[0]) == (classes or max(2, len(rows[0]))):
            return rows[0]
        if delimiter == "," or all(len(row) > 1 for row in rows):
            # Names such as "tench, Tinca tinca" are often left unquoted after an index.
            if len(set(map(len, rows))) > 1 and all(_is_index(row[0]) for row in rows[1:]):
                rows = [[row[0], f"{delimiter} ".join(filter(None, row[1:]))] for row in rows]
            if len(set(map(len, rows))) == 1 and (names := _read_rows(rows, classes)):
                return names
    return None


def _read_rows(rows: Sequence[Sequence[str]], classes: int | None) -> list[str] | None:
    """None where they have neither a heading nor a column of indices, and so are no table."""
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    headings = [fold_heading(column[0]) for column in columns]
    is_above_indices = len(columns) > 1 and any(
        not _is_index(column[0]) and all(map(_is_index, column[1:])) for column in columns
    )
    # With no count to go by, only a word that no class is likely to be named is a heading.
    words = set(_HEADINGS) if classes else {w for w in _HEADINGS if "label" in w or "class" in w}
    if not (is_above_indices or (classes in (None, len(rows) - 1) and words & set(headings))):
        headings = []
    columns = [column[bool(headings) :] for column in columns]
    numbers = [column for column in columns if all(map(_is_index, column))]
    if not headings and not (numbers and len(columns) > 1):
        return None
    if not headings and len(numbers) == len(columns) == 2:
        return _order_either_way(*columns)
    counts = [each for each, word in zip(columns, headings, strict=False) if _COUNT.search(word)]
    headed = [columns[headings.index(word)] for word in _HEADINGS if word in headings]
    texts = [column for column in columns if column not in numbers]
    if len(texts) > 1 and not any(column in texts for column in headed):
        _refuse_columns()
    names = next(each for each in [*headed, *texts, columns[-1]] if each in texts or not texts)
    numbers = [column for column in numbers if not any(column is c for c in (names, *counts))]
    indices = [column for column in numbers if _are_indices(column)] or numbers[:1]
    return _agree([_order(zip(column, names, strict=True)) for column in indices] or [list(names)])


def _read_numbered(lines: Sequence[str]) -> list[str] | None:
    """Lines such as `0 dog` or `dog: 0`, unless the numbers are part of the names."""
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        pairs = [(each["index"], _unquote(each["name"])) for each in matches if each]
        indices, names = [index for index, _ in pairs], {name for _, name in pairs}
        if len(pairs) < len(lines) or not (_are_indices(indices) or 0 in map(int, indices)):
            continue
        if len(names) > _LEAST_DISTINCT * len(lines):
            return _order(pairs)
        if len(names) > 1 and _are_indices(indices) and 0 in map(int, indices):
            raise ValueError("names repeat, so its numbers may be indices or part of the names")
    return None


def _check_plain(lines: Sequence[str], is_csv: bool) -> None:
    """Raises where lines that are about to be taken as they stand may mean something else."""
    if is_csv and lines and fold_heading(lines[0]) in _HEADINGS:
        raise ValueError(f"under its heading {lines[0]!r}, it has {len(lines) - 1} names")
    numbers = [found[1] for line in lines if (found := re.match(r"\W?(\d{1,9})\D", line))]
    # Folders such as 0_dog, 10_cat and 1_cow get their indices in the order of the alphabet.
    is_sorted = numbers == sorted(numbers, key=int) or list(lines) == sorted(lines)
    if len(numbers) == len(lines) and _are_indices(numbers) and not is_sorted:
        raise ValueError("its lines are out of order, and their numbers may be indices or not")


def fold_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def _order_either_way(first: Sequence[object], second: Sequence[object]) -> list[str]:
    """Names can be numbers too, as those of grades are."""
    ways = [way for way in ((first, second), (second, first)) if all(map(_is_index, way[0]))]
    if not ways:
        raise ValueError("neither its keys nor its values are the classes' indices")
    ways = [way for way in ways if _are_indices(list(map(str, way[0])))] or ways[:1]
    return _agree([_order(zip(*way, strict=True)) for way in ways])


def _agree(readings: Sequence[list[str]]) -> list[str]:
    if any(each != readings[0] for each in readings):
        raise ValueError("two sets of numbers could be the indices, and they disagree")
    return readings[0]


def _order(pairs: Iterable[tuple[object, object]]) -> list[str]:
    numbered = sorted((int(float(str(index))), _as_name(name)) for index, name in pairs)
    first = 1 if numbered and numbered[0][0] == 1 else 0
    for expected, (index, name) in enumerate(numbered, first):
        if index != expected:
            fault = "is used twice" if index < expected else f"comes with no index {expected}"
            raise ValueError(f"the index {index}, of {name!r}, {fault}")
    return [name for _, name in numbered]


def _is_index(value: object) -> bool:
    return not isinstance(value, Mapping | list) and bool(_INDEX.fullmatch(str(value)))


def _are_indices(cells: Sequence[str]) -> bool:
    numbers = sorted(int(float(cell)) for cell in cells)
    return numbers in (list(range(first, first + len(cells))) for first in (0, 1))


def _as_name(value: object) -> str:
    if isinstance(value, Mapping | list | tuple | None) or not str(value):
        raise ValueError("a class has no name, or has a list for one")
    return str(value)


def _unquote(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2] if quoted else name


def _refuse_columns() -> list[str]:
    raise ValueError("it is not clear which column has the names; head that one `name`")
