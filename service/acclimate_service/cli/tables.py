"""Writes CSV files that a spreadsheet opens as they are meant."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click

_FORMULA_STARTS = tuple("=+-@\t\r")


def write_table(columns: Sequence[str], rows: Iterable[Mapping[str, object]], path: Path) -> None:
    """`-` is standard output."""
    # The BOM tells Excel that this is UTF-8.
    encoding = "utf-8" if path == Path("-") else "utf-8-sig"
    with click.open_file(path, "w", encoding, "replace") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _keep_text(cell) for name, cell in row.items()} for row in rows)


def _keep_text(cell: object) -> object:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
