"""Reads class names in the forms that people keep them in, and puts them in the outputs' order."""

import ast
import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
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
_INDEX = re.compile(r"\d{1,9}(\.0)?")
_INDEX_FIRST = re.compile(r"(?P<index>\d{1,9})(\s*[:=|]\s*|[.)]?\s+(-\s+)?)(?P<name>\S.*)")
_INDEX_LAST = re.compile(r"(?P<name>.*[^\s:=|])[\s:=|]+(?P<index>\d{1,9})")
# ImageNet has two classes named crane, but "1 star", "2 stars", "3 stars" are whole names.
_LEAST_DISTINCT = 0.9


def read_names(given: object, classes: int) -> list[str]:
    """From a file's path, a list of names, or a mapping between names and indices."""
    is_file = isinstance(given, str | os.PathLike)
    try:
        if isinstance(given, str | os.PathLike):
            return _read_file(Path(given).expanduser(), classes)
        return _read_value(given)
    except (OSError, ValueError, TypeError, RecursionError, csv.Error, yaml.YAMLError) as error:
        where = f"file {given}" if is_file else "given"
        raise ModelError(
            f"Cannot read the labels {where} ({first_line(error)}): give the class names in the "
            "order of the model's outputs, one a line in UTF-8 text, or as a JSON list."
        ) from error


def _read_file(path: Path, classes: int) -> list[str]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
    text = path.read_text(encoding="utf-8-sig").strip()
    if path.suffix.lower() in (".yaml", ".yml"):
        # All as text, or the class "no" would become False.
        return _read_value(yaml.load(text, yaml.BaseLoader))
    if re.match(r"""\{|\[\s*["'{\[]|\[[\d\s,]*\]$""", text):
        return _read_value(_parse_literal(text))
    lines = [line.strip() for line in text.splitlines()]
    filled = [line for line in lines if line.strip(",;\t") and not re.fullmatch("sep=.", line)]
    if names := _read_table(filled, classes) or _read_numbered(filled):
        return names
    if "" in lines:
        raise ValueError(f"line {lines.index('') + 1} is blank")
    return (
        [_unquote(line.rstrip(",;")) for line in filled] if path.suffix.lower() == ".csv" else lines
    )


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError, MemoryError):
            raise error from None


def _read_value(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        if inner := [value[key] for key in _KEYS if isinstance(value.get(key), Mapping | list)]:
            return _read_value(inner[0])
        if all(map(_is_index, value)):
            # torchvision's and Keras's ImageNet index gives a WordNet id, and then the name.
            return _order((at, n[-1] if isinstance(n, list) else n) for at, n in value.items())
        if all(map(_is_index, value.values())):
            return _order((at, name) for name, at in value.items())
        raise ValueError("neither its keys nor its values are the classes' indices")
    if isinstance(value, Set | str) or not isinstance(value, Iterable):
        raise ValueError("it is not a list")
    items = list(value)
    if items and all(isinstance(each, Mapping) for each in items):
        rows = [[str(each.get(key, "")) for key in items[0]] for each in items]
        return _read_rows([list(items[0]), *rows], len(items)) or _refuse_columns()
    return list(map(_as_name, items))


def _read_table(lines: Sequence[str], classes: int) -> list[str] | None:
    for delimiter in "\t;,":
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if len(rows) == 1 and len(rows[0]) == classes:
            return [cell.strip() for cell in rows[0]]
        if delimiter == "," or all(len(row) > 1 for row in rows):
            rows = [[cell.strip() for cell in row] for row in rows]
            # Names such as "tench, Tinca tinca" are often left unquoted after an index.
            if len(set(map(len, rows))) > 1 and all(_is_index(row[0]) for row in rows[1:]):
                rows = [[row[0], f"{delimiter} ".join(filter(None, row[1:]))] for row in rows]
            if len(set(map(len, rows))) == 1 and (names := _read_rows(rows, classes)):
                return names
    return None


def _read_rows(rows: Sequence[Sequence[str]], classes: int) -> list[str] | None:
    """None where they have neither a heading nor a column of indices, and so are no table."""
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    headings = [re.sub(r"[\W_]", "", column[0]).casefold() for column in columns]
    is_above_indices = len(columns) > 1 and any(
        not _is_index(column[0]) and all(map(_is_index, column[1:])) for column in columns
    )
    if not (is_above_indices or (len(rows) == classes + 1 and set(headings) & set(_HEADINGS))):
        headings = []
    columns = [column[bool(headings) :] for column in columns]
    numbers = [column for column in columns if all(map(_is_index, column))]
    if not headings and not (numbers and len(columns) > 1):
        return None
    headed = [columns[headings.index(word)] for word in _HEADINGS if word in headings]
    texts = [column for column in columns if column not in numbers]
    if len(texts) > 1 and not any(column in texts for column in headed):
        _refuse_columns()
    names = next(each for each in [*headed, *texts, columns[-1]] if each in texts or not texts)
    numbers = [column for column in numbers if column is not names]
    # A column of counts can stand beside the indices.
    indices = [column for column in numbers if _are_indices(column)] or numbers[:1]
    orders = [_order(zip(column, names, strict=True)) for column in indices] or [list(names)]
    if any(order != orders[0] for order in orders):
        raise ValueError("two columns could be the indices, and they disagree")
    return orders[0]


def _read_numbered(lines: Sequence[str]) -> list[str] | None:
    """Lines such as `0 dog` or `dog: 0`, unless the numbers are part of the names."""
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        pairs = [(each["index"], _unquote(each["name"])) for each in matches if each]
        indices, names = [index for index, _ in pairs], {name for _, name in pairs}
        is_numbered = len(pairs) == len(lines) and len(names) > _LEAST_DISTINCT * len(lines)
        if is_numbered and (_are_indices(indices) or 0 in map(int, indices)):
            return _order(pairs)
    return None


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
