"""One replay, from its options to its outputs."""

import asyncio
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import click
from tqdm import tqdm

from acclimate import AcclimateError, Decoding, Folder, Labels, SettingError
from acclimate_service.cli.banner import describe_model
from acclimate_service.cli.replay.feedback import Feedback, Labeller
from acclimate_service.cli.replay.load import Load, Record, Sender
from acclimate_service.cli.replay.plan import Item, Scenario
from acclimate_service.cli.replay.report import build_report, format_report
from acclimate_service.cli.replay.target import Target

_STDOUT = Path("-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outputs:
    json_path: Path | None = None
    plot_path: Path | None = None

    def __post_init__(self) -> None:
        # Checked now, so that a long run is not lost to a typo.
        if self.plot_path and self.plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SettingError(f"Cannot draw to {self.plot_path}: end it in .png, .svg or .pdf.")
        for path in (self.json_path, self.plot_path):
            if path and path != _STDOUT and not os.access(f"{path.parent}/.", os.W_OK):
                raise SettingError(f"Cannot write {path}: choose a writable folder that exists.")


def replay(
    scenario: Scenario,
    load: Load,
    feedback: Feedback,
    outputs: Outputs,
    connect: Callable[[], Target],
    reference: str | None = None,
) -> None:
    folders = scenario.scan()
    if reference is not None:
        _check_apart(reference, folders)
    if feedback.feedback_share and not any(folder.class_names for folder in folders):
        raise SettingError("--feedback needs true labels: give a folder with class folders.")
    labels, items, record = asyncio.run(_send(connect(), scenario, folders, load, feedback))
    if not record.answers:
        causes = [*record.errors, *(f"{path}: {why}" for path, why in record.skipped.items())]
        raise AcclimateError(f"No image was answered ({causes[0]}).")
    for folder in folders:
        record.skipped.update(folder.skipped)
    report = build_report(items, record, labels.names)
    click.echo(format_report(report), err=outputs.json_path == _STDOUT)
    if outputs.json_path:
        with click.open_file(outputs.json_path, "w") as file:
            click.echo(json.dumps(dataclasses.asdict(report), indent=2), file)
    if outputs.plot_path:
        from acclimate_service.cli.replay.plot import draw_replay

        draw_replay(items, record.answers, outputs.plot_path)


def _check_apart(reference: str, folders: Sequence[Folder]) -> None:
    from acclimate.streams import find_reference

    known = set(map(os.path.realpath, find_reference(reference).paths))
    scored = (path for folder in folders if folder.class_names for path in folder.paths)
    if shared := [path for path in scored if os.path.realpath(path) in known]:
        raise SettingError(
            f"The reference holds {len(shared)} of the images to be scored, such as {shared[0]}, "
            "so it would give their labels away: give --reference other images."
        )


async def _send(
    target: Target, scenario: Scenario, folders: Sequence[Folder], load: Load, feedback: Feedback
) -> tuple[Labels, list[Item], Record]:
    async with contextlib.aclosing(target):
        model = await target.describe_model()
        click.echo(describe_model(model), err=True)
        labels = Labels(model.labels, model.aliases)
        items = scenario.plan(folders, labels, Decoding(model.bit_depth, model.bands))
        labeller = Labeller(feedback, classes=len(labels), seed=scenario.seed)
        with tqdm(total=len(items), unit="image", leave=False) as bar:
            return labels, items, await Sender(target, items, load, labeller, bar.update).run()
