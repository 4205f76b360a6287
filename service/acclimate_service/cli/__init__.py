"""The `acclimate` command. Whatever is slow to import is imported inside a command."""

import json
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from acclimate import AcclimateError, SettingError, options
from acclimate.offline.schedule import RECIPES, VOTING_METHODS, Schedule
from acclimate_service import limits
from acclimate_service.limits import Limits
from acclimate_service.settings import STREAM_SERIES, Settings, take

if TYPE_CHECKING:
    from acclimate_service.cli.replay.target import Target

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_SET_FOR_A_STREAM = ("method", "learner", "guard", "step_images", "learning_rate")
_COUNT = click.IntRange(min=1)
_RATE = click.FloatRange(0, min_open=True)
_SHARE = click.FloatRange(0, 1)
_OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def _setting(flag: str, meaning: str, **details: Any) -> Decorator:
    """An option that can also be set in the environment."""
    variable = "ACCLIMATE_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, help=meaning, **details)


def _together(*settings: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(settings), command)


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


_model_settings = _together(
    _setting("--model", "A timm or transformers name or folder; FILE.onnx.", default=options.MODEL),
    _setting("--checkpoint", "Weights for the architecture in --model.", metavar="FILE"),
    _setting(
        "--checkpoint-key", "Which of its sets of weights, such as state_dict.", metavar="KEY"
    ),
    _setting("--labels", "Class names: one per line, or CSV, JSON or YAML.", metavar="FILE"),
    _setting(
        "--preprocessing",
        'What the model was trained with, such as \'{"size": 224, "mean": 0.5, "std": 0.5}\'.',
        type=_read_preprocessing,
        metavar="JSON|imagenet",
    ),
    _setting(
        "--outputs", "What the model gives.", type=click.Choice(options.OUTPUTS), default="auto"
    ),
    _setting(
        "--bit-depth", "Of 16-bit files that do not state their own.", type=click.IntRange(8, 16)
    ),
    _setting(
        "--bands", "Which bands of a TIFF or JPEG 2000 to use.", type=_read_bands, metavar="R,G,B"
    ),
    _setting("--generic", "A timm backbone; repeatable.", multiple=True, default=[options.GENERIC]),
    _setting("--device", "auto, cpu, cuda or cuda:N.", default="auto"),
    _setting("--precision", "", type=click.Choice(options.PRECISIONS), default="auto"),
)
_stream_settings = _together(
    _setting("--method", "", type=click.Choice(options.METHODS), default=options.METHOD),
    _setting(
        "--learner",
        "Trains a copy of the model for each stream.",
        type=click.Choice([options.NO_LEARNER, *options.LEARNERS]),
        default=options.NO_LEARNER,
    ),
    _setting("--guard/--no-guard", "Undo and withhold harmful steps.", default=True),
    _setting("--step-images", "Images a learner's step.", default=options.STEP_IMAGES),
    _setting("--learning-rate", "[default: the learner's own]", type=float),
    _setting("--bank-capacity", "Rows a stream.", type=_COUNT, default=options.BANK_CAPACITY),
    _setting("--max-streams", "", type=_COUNT, default=options.MAX_STREAMS),
    _setting("--stream-memory", "MiB for all streams.", default=options.STREAM_MEMORY_MB),
    _setting("--search", "Neighbour search.", type=click.Choice(options.SEARCHES), default="torch"),
)
_api_key = _setting("--api-key", "The bearer token. Prefer ACCLIMATE_API_KEY.", metavar="KEY")


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="acclimate")
def acclimate() -> None:
    """Keeps an image classifier accurate when its inputs drift, with no labels."""


@acclimate.command()
@_model_settings
@_stream_settings
@_setting("--shadow", "Return the model's own answers, and adapt beside them.", is_flag=True)
@_setting("--thumbnails", "Keep small pictures in memory, for the web page.", is_flag=True)
@_setting("--host", "", default="127.0.0.1")
@_setting(
    "--port", "0 takes a free one.", type=click.IntRange(0, 65535), default=8000, cls=_PortOption
)
@_api_key
@_setting("--api-keys", "Named keys, each with its own streams.", metavar="NAME:KEY,...")
@_setting("--allow-open", "Serve beyond loopback with no API key.", is_flag=True)
@_setting(
    "--state",
    "Where streams are stored.  [default: your state folder]",
    metavar="DIR|redis://...|none",
)
@_setting("--max-queue", "Waiting images, before 429.", type=_COUNT, default=Limits.max_queue)
@_setting("--max-queued-mb", "Waiting MiB, before 429.", type=_COUNT, default=Limits.max_queued_mb)
@_setting("--max-body-mb", "MiB a request.", type=_COUNT, default=Limits.max_body_mb)
@_setting("--body-seconds", "Longest pause in a body.", type=_RATE, default=Limits.body_seconds)
@_setting(
    "--keep-alive-seconds",
    "How long an idle connection stays open.",
    type=_COUNT,
    default=Limits.keep_alive_seconds,
)
@_setting("--stream-series", "Streams in /metrics.", type=click.IntRange(0), default=STREAM_SERIES)
@_setting("--log-level", "", type=click.Choice(["debug", "info", "warning"]), default="info")
def serve(**given: Any) -> None:
    """Serve a model over HTTP. Each option is also ACCLIMATE_<NAME> in the environment."""
    from acclimate_service.cli.serve import serve

    serve(Settings.sort(given))


def read_environment() -> Settings:
    """The settings that `acclimate serve` would have with no option on its command line."""
    return Settings.sort(serve.make_context("serve", []).params)


@acclimate.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@_setting("--url", "A running server.", default=options.URL)
@_api_key
@click.option("--stream", default=options.STREAM)
@click.option("--top-k", type=_COUNT, default=options.TOP_K, help="Classes to list with --json.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def predict(files: tuple[Path, ...], url: str, api_key: str | None, **given: Any) -> None:
    """Post image files, or folders of them, to a server, and print its answers."""
    from acclimate import Client
    from acclimate_service.cli.predict import print_predictions

    with Client(url, api_key=api_key) as client:
        sys.exit(0 if print_predictions(client, files, **given) else 1)


@acclimate.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def download(folder: Path) -> None:
    """Fetch 3,925 labelled images of Imagenette (a 330 MB download) for `replay`."""
    from acclimate_service.cli.download import download_imagenette

    download_imagenette(folder)


@acclimate.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new timm folder.")
@_model_settings
@click.option("--recipe", type=click.Choice(RECIPES), default=Schedule.recipe)
@click.option(
    "--method", type=click.Choice(VOTING_METHODS), default=Schedule.method, help="Pseudolabels."
)
@click.option("--epochs", type=_COUNT, default=Schedule.epochs)
@click.option("--batch-size", type=click.IntRange(min=2), default=Schedule.batch_size)
@click.option("--learning-rate", type=_RATE, help="[default: 0.05 with BatchNorm, else 0.002]")
@click.option("--seed", type=click.IntRange(min=0), default=Schedule.seed)
def adapt(folder: Path, out: Path, **given: Any) -> None:
    """Retrain a model on a folder of unlabelled images, and write it as a timm folder.

    After an interruption, the same command carries on.
    """
    from acclimate_service.cli.adapt import adapt

    adapt(folder, out, take(Schedule, given), given)


@acclimate.command()
@click.argument(
    "folders",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@_setting("--url", "A running server. Without it, the models run in this process.")
@_api_key
@_model_settings
@_stream_settings
@click.option("--order", type=click.Choice(["iid", "sorted", "rsut"]), default="iid")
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
@click.option("--limit", type=_COUNT, help="Images a domain, drawn at random.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
@click.option("--batch-size", type=click.IntRange(1, limits.MAX_IMAGES), default=32)
@click.option("--streams", type=_COUNT, default=1, help="Requests take turns among this many.")
@click.option("--stream", help="Use this stream and keep it, instead of temporary ones.")
@click.option("--concurrency", type=_COUNT, help="Requests in flight.  [default: 1]")
@click.option(
    "--rate",
    type=_RATE,
    help="Requests a second, sent whether or not earlier ones are answered.",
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
    help="Share of images to label, as 0.02.",
)
@click.option(
    "--wrong-labels", "wrong_share", type=_SHARE, default=0, help="Share of those labels."
)
@click.option("--json", "json_path", type=_OUTPUT, help="Write the report as JSON; - is stdout.")
@click.option("--plot", "plot_path", type=_OUTPUT, help="Draw accuracy over time (PNG, SVG, PDF).")
@click.pass_context
def replay(context: click.Context, /, url: str | None, api_key: str | None, **given: Any) -> None:
    """Stream folders of images at a model, and report its accuracy and speed.

    Each folder is one domain, and they play in the order given. Subfolders are classes,
    named by label, WordNet id or index.
    """
    from acclimate_service.cli.replay.command import Outputs, replay
    from acclimate_service.cli.replay.feedback import Feedback
    from acclimate_service.cli.replay.load import Load
    from acclimate_service.cli.replay.plan import Scenario
    from acclimate_service.cli.replay.remote import RemoteTarget

    retry_seconds = given.pop("retry_seconds")
    pick = partial(take, given=given)
    run = partial(replay, pick(Scenario), pick(Load), pick(Feedback), pick(Outputs))
    if not url:
        run(partial(_load_local_target, given))
        return
    typed = [n for n in given if context.get_parameter_source(n) == ParameterSource.COMMANDLINE]
    if fixed := [name for name in typed if name not in _SET_FOR_A_STREAM]:
        flag = "--" + fixed[0].replace("_", "-")
        raise SettingError(f"The server at --url has its own {flag}: leave one of the two out.")
    settings = {name: given[name] for name in typed}
    run(partial(RemoteTarget, url, api_key=api_key, retry_seconds=retry_seconds, settings=settings))


def _load_local_target(adapter_options: dict[str, Any]) -> "Target":
    from acclimate_service.cli.replay.local import LocalTarget

    return LocalTarget(adapter_options)


def main() -> None:
    # Pillow says so of a phone's largest photos. Our own limits on pixels apply.
    warnings.filterwarnings("ignore", ".*decompression bomb")
    try:
        acclimate(prog_name="acclimate")
    except AcclimateError as error:
        sys.exit(f"Error: {error}")
