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

from acclimate import AcclimateError, Decoding, Folder, Labels, ModelInfo, SettingError
from acclimate.options import EXTERNAL, NO_LEARNER
from acclimate_service.cli.banner import describe_model
from acclimate_service.cli.replay.feedback import Feedback, Labeller
from acclimate_service.cli.replay.load import Load, Record, Sender
from acclimate_service.cli.replay.plan import Item, Scenario
from acclimate_service.cli.replay.report import Report, build_report
from acclimate_service.cli.replay.target import Target
from acclimate_service.cli.replay.text import format_report
from acclimate_service.cli.replay.verdict import HARM

_STDOUT = Path("-")
# 1 is an error, and 2 a wrong command line.
_EXIT_ON_HARM = 3
_ORDERS, _ORDERS_IF_SLOW, _MANY_IMAGES = 5, 3, 4000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outputs:
    json_path: Path | None = None
    plot_path: Path | None = None
    csv_path: Path | None = None
    html_path: Path | None = None
    fail_on_harm: bool = False

    def __post_init__(self) -> None:
        # Checked now, so that a long run is not lost to a typo.
        if self.plot_path and self.plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SettingError(f"Cannot draw to {self.plot_path}: end it in .png, .svg or .pdf.")
        if _STDOUT in (self.csv_path, self.html_path):
            raise SettingError("Only --json can go to standard output: name a file.")
        for path in (self.json_path, self.plot_path, self.csv_path, self.html_path):
            if path and path != _STDOUT and not os.access(f"{path.parent}/.", os.W_OK):
                raise SettingError(f"Cannot write {path}: choose a writable folder that exists.")


def replay(
    scenario: Scenario,
    load: Load,
    feedback: Feedback,
    outputs: Outputs,
    scratch: Path,
    connect: Callable[[], Target],
    reference: str | None = None,
) -> None:
    folders = scenario.scan(scratch)
    if reference is not None:
        _check_apart(reference, folders)
    needs_labels = {"--feedback": feedback.feedback_share, "--fail-on-harm": outputs.fail_on_harm}
    for flag in filter(needs_labels.get, needs_labels):
        if not any(folder.class_names for folder in folders):
            raise SettingError(f"{flag} needs true labels: give a folder with class folders.")
    model, records = asyncio.run(_send(connect(), scenario, folders, load, feedback))
    if not (record := records[0]).answers:
        causes = [*record.errors, *(f"{path}: {why}" for path, why in record.skipped.items())]
        raise AcclimateError(f"No image was answered ({causes[0]}).")
    for folder in folders:
        record.skipped.update(folder.skipped)
    for later in records[1:]:
        record.errors.update({f"in a later order: {why}": n for why, n in later.errors.items()})
    report = build_report(records, Labels(model.labels, model.aliases))
    _write(report, record, model, outputs)
    if outputs.fail_on_harm and (report.errors or not report.verdict):
        raise AcclimateError("Harm cannot be ruled out: requests failed, or too few have a class.")
    if outputs.fail_on_harm and report.verdict and report.verdict.result == HARM:
        raise SystemExit(_EXIT_ON_HARM)


def _write(report: Report, record: Record, model: ModelInfo, outputs: Outputs) -> None:
    click.echo(format_report(report), err=outputs.json_path == _STDOUT)
    if outputs.json_path:
        with click.open_file(outputs.json_path, "w") as file:
            click.echo(json.dumps(dataclasses.asdict(report), indent=2), file)
    if not (outputs.plot_path or outputs.csv_path or outputs.html_path):
        return
    from acclimate_service.cli.replay import exports, plot

    if outputs.plot_path:
        plot.draw_replay(record.answered).savefig(outputs.plot_path)
    if outputs.csv_path:
        exports.write_csv(record.answered, model.labels, outputs.csv_path)
    if outputs.html_path:
        exports.write_html(report, record.answered, model, outputs.html_path)


def _check_apart(reference: str, folders: Sequence[Folder]) -> None:
    from acclimate.streams import find_reference

    known = {str(path.resolve()) for path in find_reference(reference).paths}
    scored = (path for folder in folders if folder.class_names for path in folder.paths)
    if shared := [path for path in scored if str(path.resolve()) in known]:
        raise SettingError(
            f"The reference holds {len(shared)} of the images to be scored, such as {shared[0]}, "
            "so it would give their labels away: give --reference other images."
        )


async def _send(
    target: Target, scenario: Scenario, folders: Sequence[Folder], load: Load, feedback: Feedback
) -> tuple[ModelInfo, list[Record]]:
    async with contextlib.aclosing(target):
        model = await target.describe_model()
        click.echo(describe_model(model), err=True)
        labels = Labels(model.labels, model.aliases)
        if model.model == EXTERNAL:
            folders = [scenario.add_scores(each, labels) for each in folders]
        items = scenario.plan(folders, labels, Decoding(model.bit_depth, model.bands))
        orders, records = load.orders or _choose_orders(items, load, model), list[Record]()
        with tqdm(total=orders * len(items), unit="image", leave=False) as bar:
            while len(records) < orders and all(each.answers for each in records):
                target.start_order(number := len(records), orders)
                sent = scenario.reorder(items, number) if number else items
                labeller = Labeller(feedback, classes=len(labels), seed=scenario.seed + number)
                records.append(await Sender(target, sent, load, labeller, bar.update).run())
        return model, records


def _choose_orders(items: Sequence[Item], load: Load, model: ModelInfo) -> int:
    is_load_test = load.rate or load.concurrency
    if load.stream or is_load_test or all(item.class_index is None for item in items):
        return 1
    return _ORDERS_IF_SLOW if len(items) > _MANY_IMAGES or model.learner != NO_LEARNER else _ORDERS
