"""The `acclimate` command. Whatever is slow to import is imported inside a command."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from acclimate import AcclimateError, SettingError, options
from acclimate_service import limits

if TYPE_CHECKING:
    from acclimate_service.replay.target import Target

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_COUNT = click.IntRange(min=1)
_SHARE = click.FloatRange(0, 1)
_OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def _setting(flag: str, meaning: str, **details: Any) -> Decorator:
    """An option that can also be set in the environment."""
    variable = "ACCLIMATE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, help=meaning, **details)


_ADAPTER_SETTINGS = (
    _setting("--model", "A timm name, or a timm folder.", default=options.MODEL),
    _setting("--checkpoint", "Weights for the architecture in --model.", metavar="FILE"),
    _setting("--labels", "Class names, one a line.", metavar="FILE"),
    _setting("--generic", "A timm backbone; repeatable.", multiple=True, default=[options.GENERIC]),
    _setting("--method", "", type=click.Choice(options.METHODS), default=options.METHOD),
    _setting("--bank-capacity", "Rows a stream.", type=_COUNT, default=options.BANK_CAPACITY),
    _setting("--max-streams", "", type=_COUNT, default=options.MAX_STREAMS),
    _setting("--search", "Neighbour search.", type=click.Choice(options.SEARCHES), default="torch"),
    _setting("--device", "auto, cpu, cuda or cuda:N.", default="auto"),
    _setting("--precision", "", type=click.Choice(options.PRECISIONS), default="auto"),
)
_api_key = _setting("--api-key", "The bearer token. Prefer ACCLIMATE_API_KEY.", metavar="KEY")


def _adapter_settings(command: Callable[..., None]) -> Callable[..., None]:
    for setting in reversed(_ADAPTER_SETTINGS):
        command = setting(command)
    return command


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="acclimate")
def acclimate() -> None:
    """Keeps an image classifier accurate when its inputs drift, with no labels."""


@acclimate.command()
@_adapter_settings
@_setting("--host", "", default="127.0.0.1")
@_setting("--port", "0 takes a free one.", type=click.IntRange(0, 65535), default=8000)
@_api_key
@_setting("--allow-open", "Serve beyond loopback with no API key.", is_flag=True)
@_setting("--max-queue", "Waiting images, before 429.", type=_COUNT, default=limits.MAX_QUEUE)
@_setting(
    "--state",
    "Where streams are stored; with none they end with the process.",
    type=click.Choice(["none"]),
    default="none",
    expose_value=False,
)
def serve(
    host: str, port: int, api_key: str | None, allow_open: bool, max_queue: int, **adapter: Any
) -> None:
    """Serve a model over HTTP. Each option is also ACCLIMATE_<NAME> in the environment."""
    from acclimate_service.serve import serve

    serve(
        adapter, host=host, port=port, api_key=api_key, allow_open=allow_open, max_queue=max_queue
    )


@acclimate.command()
@click.argument(
    "folders",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@_setting("--url", "A running server. Without it, the models run in this process.")
@_api_key
@_adapter_settings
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
    type=click.FloatRange(0, min_open=True),
    help="Requests a second, sent whether or not earlier ones are answered.",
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
    from acclimate_service.replay.command import Outputs, replay
    from acclimate_service.replay.feedback import Feedback
    from acclimate_service.replay.load import Load
    from acclimate_service.replay.plan import Scenario
    from acclimate_service.replay.remote import RemoteTarget

    def take(kind: Any) -> Any:
        return kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind)})

    run = partial(replay, take(Scenario), take(Load), take(Feedback), take(Outputs))
    if not url:
        run(partial(_load_local_target, given))
        return
    typed = [n for n in given if context.get_parameter_source(n) == ParameterSource.COMMANDLINE]
    for name in set(typed) - {"method"}:
        flag = "--" + name.replace("_", "-")
        raise SettingError(f"The server at --url has its own {flag}: leave one of the two out.")
    method = given["method"] if typed else None
    run(partial(RemoteTarget, url, api_key=api_key, method=method))


def _load_local_target(adapter_options: dict[str, Any]) -> "Target":
    from acclimate_service.replay.local import LocalTarget

    return LocalTarget(adapter_options)


def main() -> None:
    try:
        acclimate(prog_name="acclimate")
    except AcclimateError as error:
        sys.exit(f"Error: {error}")
