"""The `acclimate` command. Whatever is slow to import is imported inside a command."""

import dataclasses
import json
import re
import shlex
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from acclimate import AcclimateError, SettingError, options
from acclimate.options import ModelOptions, Options, Schedule, StreamSettings
from acclimate_service.settings import MAX_IMAGES, Settings

if TYPE_CHECKING:
    from acclimate_service.cli.replay.target import Target

type Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_COUNT = click.IntRange(min=1)
_RATE = click.FloatRange(0, min_open=True)
_SHARE = click.FloatRange(0, 1)
_OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


class _PortOption(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """Kubernetes sets ACCLIMATE_PORT=tcp://... in every pod if a Service is named acclimate."""
        value = super().resolve_envvar_value(ctx)
        return None if value and value.startswith(("tcp://", "udp://", "sctp://")) else value


def _read_bands(text: str) -> list[int]:
    if not re.fullmatch(r"\d+([, ]+\d+)*", text.strip()):
        raise ValueError("write numbers, as in 3,2,1")
    return list(map(int, re.findall(r"\d+", text)))


def _read_preprocessing(text: str) -> dict[str, Any] | str:
    if text.casefold() == "imagenet":
        return text
    if not isinstance(found := json.loads(text), dict):
        raise ValueError("write a JSON object, in braces")
    return found


_PARSED: dict[str, dict[str, Any]] = {
    "preprocessing": {"type": _read_preprocessing},
    "bands": {"type": _read_bands},
    "generic": {"multiple": True},
    "port": {"cls": _PortOption},
}


def _to_option(field: dataclasses.Field[Any], *, from_environment: bool) -> Decorator:
    flag, details = "--" + field.name.replace("_", "-"), field.metadata
    kind = details.get("kind", type(field.default))
    written: dict[str, Any] = {"default": field.default, "metavar": details.get("metavar")}
    if kind is bool:
        flag += f"/--no-{flag[2:]}" if field.default else ""
        written["is_flag"] = True
    elif "choices" in details:
        written["type"] = click.Choice(list(details["choices"]))
    elif kind in (int, float):
        limited = click.IntRange if kind is int else click.FloatRange
        written["type"] = limited(details["low"], details.get("high")) if "low" in details else kind
    variable = f"ACCLIMATE_{field.name.upper()}" if from_environment else None
    written |= _PARSED.get(field.name, {})
    return click.option(flag, envvar=variable, help=details["meaning"], **written)


def _options(kind: Any, *, skip: Collection[str] = (), from_environment: bool = True) -> Decorator:
    """An option for each field of a dataclass of settings."""
    fields = [each for each in reversed(dataclasses.fields(kind)) if each.name not in skip]
    added = [_to_option(each, from_environment=from_environment) for each in fields]
    return lambda command: reduce(lambda inner, outer: outer(inner), added, command)


def _number_by_class(flag: str, name: str, meaning: str) -> Decorator:
    def read(text: str) -> tuple[str, float]:
        label, equals, number = text.rpartition("=")
        if not equals:
            raise ValueError("write a class and a number, as in defect=0.5")
        return label, float(number)

    def gather(_: object, __: object, pairs: list[tuple[str, float]]) -> dict[str, float]:
        if len(dict(pairs)) < len(pairs):
            raise click.BadParameter("it names a class twice")
        return dict(pairs)

    return click.option(
        flag, name, multiple=True, type=read, callback=gather, metavar="NAME=NUMBER", help=meaning
    )


def _take(kind: Any, given: dict[str, Any]) -> Any:
    """Builds a dataclass from the options of the same names, and removes them from `given`."""
    return kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind)})


_api_key = _to_option(Settings.__dataclass_fields__["api_key"], from_environment=True)


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="acclimate")
def acclimate() -> None:
    """Keeps an image classifier accurate when its inputs drift, with no labels."""


@acclimate.command()
@_options(Settings)
def serve(**given: Any) -> None:
    """Serve a model over HTTP. Each option is also ACCLIMATE_<NAME> in the environment."""
    from acclimate_service.cli.serve import serve

    serve(Settings(**given))


def read_environment() -> Settings:
    """The settings that `acclimate serve` would have with no option on its command line."""
    return Settings(**serve.make_context("serve", []).params)


_url = click.option("--url", envvar="ACCLIMATE_URL", help="A running server.", default=options.URL)
_fps = click.option(
    "--fps", type=_RATE, help="Frames to take from each second of a video.  [default: all]"
)


@acclimate.command()
@click.argument("sources", nargs=-1, required=True)
@_url
@_api_key
@click.option("--stream", default=options.STREAM)
@click.option("--top-k", type=_COUNT, default=options.TOP_K, help="Classes to list with --json.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append JSON lines to this file, and skip the files that it already has.",
)
@click.option(
    "--order",
    type=click.Choice(["shuffled", "listed"]),
    default="shuffled",
    help="The order in which the files are posted.",
)
@_fps
def predict(url: str, api_key: str | None, **given: Any) -> None:
    """Post images to a server, and print its answers.

    Each of SOURCES is a file, a folder, a CSV of paths, a video or an RTSP address.
    """
    from acclimate import Client
    from acclimate_service.cli.predict import Plan, print_predictions

    with Client(url, api_key=api_key) as client:
        sys.exit(0 if print_predictions(client, Plan(**given)) else 1)


@acclimate.command()
@_url
@_api_key
@click.option("--stream", default=options.STREAM)
@click.option("--out", type=_OUTPUT, default="-", help="A CSV file.")
def labels(url: str, api_key: str | None, stream: str, out: Path) -> None:
    """Export the labels that a stream has been given, as CSV."""
    from acclimate import Client
    from acclimate_service.cli.tables import write_table

    with Client(url, api_key=api_key) as client:
        write_table(["name", "id", "label"], map(vars, client.labels(stream)), out)


@acclimate.group()
def state() -> None:
    """Work on stored streams."""


@state.command()
@click.argument("old", metavar="FROM")
@click.argument("new", metavar="TO")
@_options(ModelOptions, skip=("reference", "check_reference"))
@click.option(
    "--rename",
    "renames",
    multiple=True,
    metavar="OLD=NEW",
    help="A class's name in the new model. NEW may be unknown.",
)
@click.pass_context
def copy(context: click.Context, /, old: str, new: str, renames: list[str], **given: Any) -> None:
    """Back up, restore or move a store. FROM and TO are folders, or redis://... addresses.

    With --model, carry its labels and settings over to that model. FROM is never changed.
    """
    from acclimate.streams import StreamFactory
    from acclimate_service.storage.copying import Migration, copy_store, open_existing
    from acclimate_service.storage.opening import open_store

    typed = _keep_typed(context, given)
    if (typed or renames) and "model" not in typed:
        raise SettingError("These options describe a new model: give --model too.")
    if wrong := [each for each in renames if "=" not in each]:
        raise SettingError(f"Write --rename as OLD=NEW, not {wrong[0]!r}.")
    with closing(open_existing(old)) as source:
        migration = None
        if typed:
            factory = StreamFactory(Options.pick(given | {"device": "cpu", "precision": "fp32"}))
            migration = Migration(factory, dict(each.split("=", 1) for each in renames))
        with closing(open_store(new)) as target:
            counts = list(copy_store(source, target, migration))
            click.echo(f"Copied {len(counts):,} streams with {sum(counts):,} labels to {target}.")


@acclimate.command()
@click.argument("folder", type=click.Path(path_type=Path))
@_options(ModelOptions, from_environment=False)
@click.option(
    "--packages/--no-packages", default=True, help="Also gather the Python packages, about 3 GB."
)
@click.pass_context
def bundle(context: click.Context, /, folder: Path, packages: bool, **given: Any) -> None:
    """Gather all that a machine with no network needs to serve this model."""
    from acclimate_service.cli.bundle import write_bundle

    write_bundle(folder, _keep_typed(context, given), packages=packages)
    script = shlex.quote(str(folder / "acclimate"))
    click.echo(f"Copy {folder} to the other machine, and there run:\n\n  {script} serve")


def _keep_typed(context: click.Context, given: dict[str, Any]) -> dict[str, Any]:
    typed = ParameterSource.COMMANDLINE
    return {n: each for n, each in given.items() if context.get_parameter_source(n) == typed}


@acclimate.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def download(folder: Path) -> None:
    """Fetch 3,925 labelled images of Imagenette (a 330 MB download) for `replay`."""
    from acclimate_service.cli.download import download_imagenette

    download_imagenette(folder)


@acclimate.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder.")
@click.option("--onnx", is_flag=True, help="Also write the new model as ONNX.")
@click.option(
    "--labels-from", "store", metavar="DIR|redis://...", help="A store whose labels to use."
)
@click.option("--stream", default=options.STREAM, help="The stream in that store.")
@_options(ModelOptions)
@_options(Schedule, from_environment=False)
def adapt(
    folder: Path, out: Path, onnx: bool, store: str | None, stream: str, **given: Any
) -> None:
    """Retrain a model on a folder of unlabelled images.

    After an interruption, the same command carries on.
    """
    from acclimate import retrain
    from acclimate_service.storage.copying import open_existing, read_stored_labels

    labels, report = None, partial(click.echo, err=True)
    if store:
        with closing(open_existing(store)) as opened:
            labels = read_stored_labels(opened, stream)
    settings = ModelOptions.pick(given), Schedule.pick(given)
    count = retrain(folder, out, *settings, report, labels=labels, onnx=onnx)
    click.echo(f"Adapted on {count} images. Compare it on labelled ones, then serve it.")
    if (out / "config.json").exists():
        click.echo(
            f"\n  acclimate replay LABELLED --model {shlex.quote(str(out))} --method source\n"
            f"  acclimate serve --model {shlex.quote(str(out))}"
        )


@acclimate.command()
@click.argument("sources", nargs=-1, required=True)
@click.option(
    "--url",
    envvar="ACCLIMATE_URL",
    help="A running server. Without it, the models run in this process.",
)
@_api_key
@_options(Options, skip=("shadow", "thumbnails", "prediction_log", "answers_kept"))
@click.option(
    "--order",
    type=click.Choice(["iid", "sorted", "rsut"]),
    default="iid",
    help="Shuffled, class after class, or shuffled with uneven classes.",
)
@click.option(
    "--corrupt",
    "corruptions",
    multiple=True,
    metavar="NAME",
    help="noise, blur, an ImageNet-C kind such as fog, or none. Repeat it for a sequence.",
)
@click.option("--severity", type=click.IntRange(1, 5), help="[default: 3, or 5 with --ramp]")
@click.option("--ramp", is_flag=True, help="Rise from clean to --severity through each domain.")
@click.option("--unlabelled", is_flag=True, help="Do not read subfolders as classes.")
@click.option(
    "--unknown",
    metavar="PATH",
    help="Images of none of the model's classes, to mix into each domain.",
)
@click.option(
    "--orders", type=_COUNT, help="How many orders to play.  [default: up to 5; 1 with --url]"
)
@click.option(
    "--class",
    "classes",
    multiple=True,
    metavar="NAME",
    help="A class that can occur. Repeat it for each.",
)
@_number_by_class("--prior", "priors", "A class's expected share.")
@_number_by_class("--cost", "costs", "What it costs to miss a class; by default 1.")
@click.option("--limit", type=_COUNT, help="Images per domain, drawn at random.")
@_fps
@click.option("--seed", type=click.IntRange(min=0), default=0)
@click.option("--batch-size", type=click.IntRange(1, MAX_IMAGES), default=32)
@click.option(
    "--streams", type=_COUNT, default=1, help="Spread the requests over this many streams."
)
@click.option("--stream", help="Use this stream and keep it, instead of temporary ones.")
@click.option("--concurrency", type=_COUNT, help="Requests in flight.  [default: 1]")
@click.option(
    "--rate",
    type=_RATE,
    help="Requests per second, sent whether or not earlier ones are answered.",
)
@click.option(
    "--retry-seconds",
    type=click.FloatRange(0),
    default=0,
    help="With --url, how long to retry a 429 or 503.",
)
@click.option(
    "--feedback",
    "feedback_share",
    type=_SHARE,
    default=0,
    help="The share of images to label, such as 0.02.",
)
@click.option(
    "--wrong-labels",
    "wrong_share",
    type=_SHARE,
    default=0,
    help="The share of those labels that are wrong.",
)
@click.option("--json", "json_path", type=_OUTPUT, help="Write the report as JSON; - is stdout.")
@click.option("--plot", "plot_path", type=_OUTPUT, help="Draw accuracy over time (PNG, SVG, PDF).")
@click.option("--csv", "csv_path", type=_OUTPUT, help="Write a row for each image.")
@click.option("--html", "html_path", type=_OUTPUT, help="Write a report with pictures.")
@click.option("--fail-on-harm", is_flag=True, help="Exit with 3 if the verdict is harm.")
@click.pass_context
def replay(context: click.Context, /, url: str | None, api_key: str | None, **given: Any) -> None:
    """Stream images at a model, and report its accuracy and speed.

    Each of SOURCES is one domain, and they play in the order given. It is a folder whose subfolders
    are classes, a CSV of paths and labels, a video or an RTSP address.
    """
    from acclimate_service.cli.replay.command import Outputs, replay
    from acclimate_service.cli.replay.feedback import Feedback
    from acclimate_service.cli.replay.load import Load
    from acclimate_service.cli.replay.plan import Scenario
    from acclimate_service.cli.replay.remote import RemoteTarget

    retry_seconds = given.pop("retry_seconds")
    own = {name: value for name in ("classes", "priors", "costs") if (value := given.pop(name))}
    # Each order is more load on a server that may be live.
    given["orders"] = given["orders"] or (1 if url else None)
    pick = partial(_take, given=given)
    scratch = Path(context.with_resource(tempfile.TemporaryDirectory()))
    run = partial(replay, pick(Scenario), pick(Load), pick(Feedback), pick(Outputs), scratch)
    if not url:
        run(partial(_load_local_target, given, own), given["reference"])
        return
    typed = _keep_typed(context, given)
    if fixed := [name for name in typed if name not in StreamSettings.__dataclass_fields__]:
        flag = "--" + fixed[0].replace("_", "-")
        raise SettingError(f"The server at --url has its own {flag}: leave one of the two out.")
    settings = typed | own
    run(partial(RemoteTarget, url, api_key=api_key, retry_seconds=retry_seconds, settings=settings))


def _load_local_target(given: dict[str, Any], own: dict[str, Any]) -> Target:
    from acclimate_service.cli.replay.local import LocalTarget

    return LocalTarget(Settings(**given), own)


def main() -> None:
    # Pillow says so of a phone's largest photos. Our own limits on pixels apply.
    warnings.filterwarnings("ignore", ".*decompression bomb")
    try:
        acclimate(prog_name="acclimate")
    except AcclimateError as error:
        sys.exit(f"Error: {error}")
