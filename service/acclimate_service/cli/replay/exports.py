"""A replay's files for people: a row for each image, and a report with pictures."""

import base64
import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from acclimate import ImageError, ModelInfo, decode_image
from acclimate.options import UNKNOWN
from acclimate_service.cli.replay.details import SURE
from acclimate_service.cli.replay.load import Answered
from acclimate_service.cli.replay.plan import Item
from acclimate_service.cli.replay.plot import draw_calibration, draw_replay
from acclimate_service.cli.replay.report import Report
from acclimate_service.cli.replay.target import Answer
from acclimate_service.cli.tables import write_table

_PICTURES_SHOWN, _PICTURE_SIDE = 18, 128


def write_csv(answered: Answered, names: Sequence[str], path: Path) -> None:
    rows = [_describe(item, answer, names) for item, answer in answered]
    write_table(list(rows[0]), rows, path)


def write_html(report: Report, answered: Answered, model: ModelInfo, path: Path) -> None:
    """One file that loads nothing else."""

    def show(is_shown: Callable[[Item, Answer], bool]) -> list[dict[str, Any]]:
        chosen = [pair for pair in answered if is_shown(*pair)]
        # Spread over the whole replay.
        step = max(1, len(chosen) // _PICTURES_SHOWN)
        return list(_picture(chosen[::step][:_PICTURES_SHOWN], model.labels))

    galleries = {
        "Errors that adaptation made": show(lambda i, a: a.source == i.class_index != a.adapted),
        "Errors that it fixed": show(lambda i, a: a.source != i.class_index == a.adapted),
        "Other changed answers": show(
            lambda i, a: a.source != a.adapted and i.class_index not in (a.source, a.adapted)
        ),
        "Unfamiliar images": show(lambda _, answer: answer.unfamiliar > 0.5),
    }
    calibration = report.details.calibration
    template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = template.render(
        report=report,
        model=model,
        sure=SURE,
        galleries=galleries,
        timeline=_embed_figure(draw_replay(answered)),
        calibration=calibration and _embed_figure(draw_calibration(calibration)),
    )
    path.write_text(page, "utf-8", errors="replace")


def _describe(item: Item, answer: Answer, names: Sequence[str]) -> dict[str, Any]:
    unlabelled = UNKNOWN if item.is_unknown else ""
    return {
        "path": str(item.path),
        "domain": item.domain,
        "id": answer.id,
        "truth": unlabelled if item.class_index is None else names[item.class_index],
        "source": names[answer.source],
        "source_confidence": round(answer.source_confidence, 4),
        "adapted": names[answer.adapted],
        "adapted_confidence": round(answer.adapted_confidence, 4),
        "unfamiliar": answer.unfamiliar,
    }


def _picture(answered: Answered, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for item, answer in answered:
        # The file may have gone since it was sent.
        with contextlib.suppress(ImageError):
            picture = decode_image(item.read(), item.decoding, min_side=_PICTURE_SIDE)
            picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
            picture.save(content := io.BytesIO(), "JPEG")
            yield _describe(item, answer, names) | {"picture": _embed(content, "jpeg")}


def _embed_figure(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="png")
    return _embed(content, "png")


def _embed(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
