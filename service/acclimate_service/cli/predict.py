"""`acclimate predict`: posts files to a server, and prints its answers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import click

from acclimate import BadImagesError, Client, Prediction, find_images

_BATCH_SIZE = 32
_WIDEST_COLUMN = 60


def print_predictions(
    client: Client, paths: Sequence[Path], *, stream: str, top_k: int, as_json: bool
) -> bool:
    """Returns whether every file could be read. The others are answered all the same."""
    listed = list(map(_list_files, paths))
    files, all_read = list(chain(*listed)), all(listed)
    names = [_make_printable(str(file)) for file in files]
    widths = [] if as_json else _measure_columns(names, client.model().labels)
    if not as_json:
        click.echo(_format_row(["file", "label", "confidence", "source", "adapted"], widths))
    for at, result in _answer(client, files, stream, top_k):
        if isinstance(result, str):
            all_read = False
            click.echo(f"Skipped {names[at]}: {result}", err=True)
        elif as_json:
            click.echo(json.dumps({"file": str(files[at]), **asdict(result)}))
        else:
            labels = [
                _make_printable(each.label) for each in (result, result.source, result.adapted)
            ]
            cells = [names[at], labels[0], f"{result.confidence:.2f}", *labels[1:]]
            click.echo(_format_row(cells, widths))
    return all_read


def _list_files(path: Path) -> Sequence[Path]:
    if not path.is_dir():
        return [path]
    found, skipped = find_images(path)
    for other, why in skipped.items():
        click.echo(f"Skipped {_make_printable(str(other))}: {why}", err=True)
    if skipped:
        click.echo(f"Skipped {len(skipped):,} in all, in {_make_printable(str(path))}", err=True)
    if not found:
        click.echo(f"Skipped {_make_printable(str(path))}: it holds no images", err=True)
    return found


def _answer(
    client: Client, files: Sequence[Path], stream: str, top_k: int
) -> Iterator[tuple[int, Prediction | str]]:
    """Each file's position, with its prediction or why it cannot be read."""
    for start in range(0, len(files), _BATCH_SIZE):
        waiting = list(range(len(files))[start : start + _BATCH_SIZE])
        while waiting:
            try:
                answered = client.predict([files[at] for at in waiting], stream=stream, top_k=top_k)
                unread = {}
            except BadImagesError as error:
                answered = error.answered
                unread = {waiting[at]: reason for at, reason in error.reasons.items()}
            yield from zip(waiting, answered, strict=False)
            yield from unread.items()
            waiting = [at for at in waiting[len(answered) :] if at not in unread]


def _measure_columns(files: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Ahead of the answers, so that rows can be printed as they come."""
    label = min(40, max(map(len, ["adapted", *labels])))
    return [
        min(_WIDEST_COLUMN, max(map(len, ["file", *files]))),
        label,
        len("confidence"),
        label,
        0,
    ]


def _format_row(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))


def _make_printable(text: str) -> str:
    """A name must not steer the terminal."""
    return text if text.isprintable() else ascii(text)
