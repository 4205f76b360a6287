"""Runs the specialist streams, and writes their tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from acclimate_service.cli.replay.feedback import Feedback
from benchmarks import specialist_streams as streams
from benchmarks.comparisons import DEFAULT, SOURCE, compare, list_losses
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.learner_runs import LearnerRun
from benchmarks.results import Results, start_workers
from benchmarks.scoring import Setup
from benchmarks.streams import Case, few_class_cases, main_cases
from benchmarks.tables import format_table

REFERENCE = replace(DEFAULT, reference=True)
UNLABELLED = {"source": SOURCE, "default": DEFAULT, "with a reference": REFERENCE}
SETUPS = UNLABELLED | {
    "reference, 2% labelled": replace(
        REFERENCE, feedback=Feedback(feedback_share=0.02), labels_at_random=True
    ),
    "5% labelled": replace(DEFAULT, feedback=Feedback(feedback_share=0.05), labels_at_random=True),
}
_ONE_SEED = {name: replace(setup, seeds=1) for name, setup in UNLABELLED.items()}
_PEERS = {"batch statistics": "bn", "ROID": "roid"}


def _tell(setting: str, baseline: str) -> dict[str, Setup]:
    source, default = _ONE_SEED["source"], _ONE_SEED["default"]
    told = {baseline: source, "default, told": default}
    return {"source": source, "default": default} | {
        name: replace(setup, knows=(setting,)) for name, setup in told.items()
    }


def _list_streams(results: Results, cases: Sequence[Case]) -> str:
    columns = {
        name: [each.class_mean for each in results.by_case(setup, cases)]
        for name, setup in SETUPS.items()
    }
    for name, learner in _PEERS.items():
        outcomes = (
            LearnerRun(case, learner, step_images=64).outcome(results.cache) for case in cases
        )
        columns[name] = [each.learned.class_mean for each in outcomes]
    table = np.array(list(columns.values())).T
    names = [*(case.name.split()[-1] for case in cases), "mean"]
    rows = zip(names, [*table, table.mean(0)], strict=True)
    return format_table(["stream", *columns], [[n, *(f"{v:.1f}" for v in row)] for n, row in rows])


def _write_sections(results: Results) -> Iterator[str]:
    shuffled, skewed = list(streams.shuffled_cases()), list(streams.skewed_cases())
    two_class = list(streams.two_class_cases())
    others = [*streams.first_cases(), *streams.changing_cases(), *streams.set_aside_cases()]
    yield "# Accuracy on specialist images"
    yield (
        "Written by `python -m benchmarks.specialist`; see [benchmarks.md](benchmarks.md#specialist"
        "-streams) for the method.\nFigures are class-mean accuracy in per cent, over three seeds, "
        "unless the text says otherwise."
    )
    yield "## Nine shifted streams"
    yield "Batch statistics and ROID have one seed, batches of 64 and no guard."
    yield _list_streams(results, shuffled[: len(streams.NINE)])
    yield "## By group"
    yield compare(results, SETUPS, [*shuffled, *two_class, *others], with_mean=False)
    yield "## With each data set left out of the fit"
    yield "Each stream is judged by gates that were fitted on the other data sets alone."
    left_out = {n: replace(each, left_out=True) for n, each in SETUPS.items() if each != SOURCE}
    yield compare(results, left_out, [*shuffled, *two_class], with_mean=False)
    yield "## Skewed streams"
    yield compare(results, UNLABELLED, skewed, with_mean=False)
    yield "### Recall of the rarest class"
    rare = [case for case in skewed if case.group in ("90% of one", "97 to 3")]
    yield compare(results, UNLABELLED, rare, "rarest_recall", with_mean=False)
    yield "## Streams that end up under the source"
    every = [*shuffled, *two_class, *skewed]
    set_aside = [*streams.set_aside_cases(), *streams.skewed_cases(sets=streams.SET_ASIDE)]
    checks: list[tuple[str, Setup, Sequence[Case]]] = []
    for name in ("default", "with a reference"):
        checks += [
            (name, SETUPS[name], every),
            (f"{name}, data set left out", left_out[name], every),
            (f"{name}, shifts set aside, one seed", _ONE_SEED[name], set_aside),
            *(
                (f"{name}, {model}, one seed", _ONE_SEED[name], list(streams.skewed_cases(model)))
                for model in ("mobilenet", "convnext")
            ),
        ]
    yield list_losses(results, checks)
    yield "## Known classes and priors"
    yield (
        "One seed. The stream is told [which classes occur](streams.md#classes-priors-and-costs). "
        "The mask is the source with the other classes' logits removed."
    )
    few = [*few_class_cases(), *(case for case in skewed if case.group == "two classes")]
    yield compare(results, _tell("classes", "mask"), few, with_mean=False)
    yield "Told the true shares, by plain accuracy and then by class-mean:"
    uneven = [*(case for case in main_cases() if case.group == "pacs-rsut"), *rare]
    for measure in ("plain", "class_mean"):
        yield compare(results, _tell("priors", "source, told"), uneven, measure, with_mean=False)
    yield "## Other models"
    yield "### MobileNetV3"
    yield compare(results, SETUPS, list(streams.shuffled_cases("mobilenet")), with_mean=False)
    yield "### ConvNeXt, which has LayerNorm and was in no fit"
    yield compare(results, SETUPS, list(streams.shuffled_cases("convnext")), with_mean=False)
    yield "### ResNet-18 that is not renormalised, as with an ONNX file"
    frozen = {name: replace(setup, renormalise=False) for name, setup in SETUPS.items()}
    yield compare(results, frozen, shuffled, with_mean=False)
    yield "## One image per request"
    yield "One seed."
    sizes = {
        f"{name}, batch {size}": replace(_ONE_SEED[name], batch_size=size)
        for name in ("default", "with a reference")
        for size in (32, 1)
    }
    yield compare(results, sizes, [*shuffled, *two_class], with_mean=False)


@click.command()
@assets_option
@cache_option
@click.option("--out", type=click.Path(exists=True, path_type=Path), default="docs")
def main(assets: Path, cache: Path, out: Path) -> None:
    with start_workers() as workers:
        sections = []
        for section in _write_sections(Results(FeatureCache(assets, cache), workers)):
            click.echo(f"{section}\n")
            sections.append(section)
    (out / "specialist.md").write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
