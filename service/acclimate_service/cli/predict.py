"""`acclimate predict`: posts files and frames to a server, and prints its answers."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import batched
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from acclimate import (
    BadImagesError,
    Client,
    ImageError,
    Labels,
    Prediction,
    SettingError,
    encode_image,
    locate,
)
from acclimate.listing import SCORES_WANTED, is_folder, is_image_list, read_image_list, walk_images
from acclimate.options import EXTERNAL, MAX_IMAGE_NAME, hide_password
from acclimate_service.cli import videos
from acclimate_service.cli.job import Job, Task

_BATCH_SIZE, _FRAMES_A_BATCH, _READERS = 32, 8, 8
_WIDEST_COLUMN = 60


@dataclass(frozen=True, kw_only=True)
class Plan:
    sources: Sequence[str]
    stream: str
    top_k: int
    as_json: bool
    out: Path | None
    order: str
    fps: float | None


def print_predictions(client: Client, plan: Plan) -> bool:
    """Returns whether every file could be read. The others are answered all the same."""
    with contextlib.closing(Job()) as job:
        return _Run(client, plan, job).run()


class _Run:
    def __init__(self, client: Client, plan: Plan, job: Job) -> None:
        self._client, self._plan, self._job = client, plan, job
        self._model, self._all_read = client.model(), True
        self._widths: list[int] = []

    def run(self) -> bool:
        plan, job = self._plan, self._job
        for source in plan.sources:
            self._list(source)
        if plan.out:
            try:
                if done := job.resume(plan.out):
                    click.echo(f"{done:,} files have their answers in {plan.out}.", err=True)
            except OSError as error:
                raise SettingError(f"Cannot write {plan.out}: {error.strerror}.") from error
        elif not plan.as_json:
            longest = max([job.measure_longest_name(), *(len(s) + 6 for s in self._videos)])
            label = min(40, max(map(len, ["adapted", *self._model.labels])))
            self._widths = [min(_WIDEST_COLUMN, max(4, longest)), label, 10, label, 0]
            click.echo(self._format_row(["file", "label", "confidence", "source", "adapted"]))
        try:
            self._post_files()
        finally:
            for text in job.list_answers():
                click.echo(text)
        for source in self._videos:
            self._post_video(source)
        return self._all_read

    @property
    def _videos(self) -> list[str]:
        return list(filter(videos.is_video, self._plan.sources))

    def _list(self, source: str) -> None:
        is_external, is_list = self._model.model == EXTERNAL, is_image_list(source)
        if is_external and not is_list:
            raise SettingError(f"The model is external, so {SCORES_WANTED}.")
        if videos.is_video(source):
            return
        if is_folder(path := locate(source)):
            self._list_folder(path)
        elif is_list:
            labels = Labels(self._model.labels) if is_external else None
            rows = read_image_list(path, "ignored", labels)
            self._job.add(((str(row.path), row.logits) for row in rows), by_name=False)
        else:
            self._job.add([(str(path), None)], by_name=False)

    def _list_folder(self, folder: Path) -> None:
        skipped = 0

        def skip(path: Path, why: str) -> None:
            nonlocal skipped
            skipped += 1
            click.echo(f"Skipped {_make_printable(str(path))}: {why}", err=True)

        files = ((str(path), None) for path in walk_images(folder, skip))
        if not self._job.add(files, by_name=True) > 0:
            self._skip(str(folder), "it holds no images")
        if skipped:
            click.echo(f"Skipped {skipped:,} in all, in {_make_printable(str(folder))}", err=True)

    def _post_files(self) -> None:
        tasks = self._job.list_tasks(shuffled=self._plan.order == "shuffled")
        with (
            ThreadPoolExecutor(_READERS) as readers,
            tqdm(total=self._job.count(), unit="image", leave=False, disable=None) as bar,
        ):
            for batch in batched(tasks, _BATCH_SIZE, strict=False):
                answered = list(self._answer(batch, list(readers.map(_read, batch))))
                if self._plan.out:
                    self._write([text for _, text in answered])
                else:
                    for task, text in answered:
                        self._job.note_answer(task.number, text)
                bar.update(len(batch))

    def _post_video(self, source: str) -> None:
        name, frames = hide_password(source), videos.read_frames(source, self._plan.fps)
        is_live = videos.is_live(source)
        # A camera's frames are counted anew in each run.
        start = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-" * is_live
        named = ((Task(0, f"{name}#{start}{number}", None), pixels) for number, pixels in frames)
        new = (pair for pair in named if is_live or not self._job.is_done(pair[0].file))
        try:
            for batch in batched(new, 1 if is_live else _FRAMES_A_BATCH, strict=False):
                self._write([text for _, text in self._answer(*zip(*batch, strict=True))])
        except ImageError as error:
            self._skip(name, str(error))

    def _answer(self, tasks: Sequence[Task], images: Sequence[Any]) -> Iterator[tuple[Task, str]]:
        unread = {at: str(each) for at, each in enumerate(images) if isinstance(each, ImageError)}
        waiting, plan = [at for at in range(len(tasks)) if at not in unread], self._plan
        while waiting:
            logits = [tasks[at].logits for at in waiting]
            if self._model.model == EXTERNAL and None in logits:
                raise SettingError(f"The model is external, so {SCORES_WANTED}.")
            try:
                answered = self._client.predict(
                    [images[at] for at in waiting],
                    stream=plan.stream,
                    top_k=plan.top_k,
                    names=[hide_password(tasks[at].file)[-MAX_IMAGE_NAME:] for at in waiting],
                    logits=None if None in logits else logits,
                )
            except BadImagesError as error:
                answered = error.answered
                unread |= {waiting[at]: reason for at, reason in error.reasons.items()}
            for at, prediction in zip(waiting, answered, strict=False):
                yield tasks[at], self._format(tasks[at].file, prediction)
            waiting = [at for at in waiting[len(answered) :] if at not in unread]
        for at, reason in unread.items():
            self._skip(tasks[at].file, reason)

    def _format(self, file: str, prediction: Prediction) -> str:
        if not self._widths:
            return json.dumps({"file": file, **asdict(prediction)})
        label, *others = (
            each.label for each in (prediction, prediction.source, prediction.adapted)
        )
        return self._format_row([file, label, f"{prediction.confidence:.2f}", *others])

    def _format_row(self, cells: Sequence[str]) -> str:
        pairs = zip(map(_make_printable, cells), self._widths, strict=True)
        return "  ".join(cell.ljust(width) for cell, width in pairs)

    def _write(self, lines: Sequence[str]) -> None:
        with click.open_file(self._plan.out or "-", "a" if self._plan.out else "w") as file:
            click.echo("".join(f"{line}\n" for line in lines), file, nl=False)

    def _skip(self, name: str, why: str) -> None:
        self._all_read = False
        click.echo(f"Skipped {_make_printable(hide_password(name))}: {why}", err=True)


def _read(task: Task) -> bytes | ImageError:
    try:
        return encode_image(locate(task.file))
    except ImageError as error:
        return error


def _make_printable(text: str) -> str:
    """A name must not steer the terminal."""
    return text if text.isprintable() else ascii(text)
