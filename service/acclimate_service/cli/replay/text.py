"""Words a replay's report for the terminal."""

from collections.abc import Iterator, Sequence

from acclimate_service.cli.replay.details import SURE, Details
from acclimate_service.cli.replay.report import Report

_SKIPPED_SHOWN, _CLASSES_SHOWN, _CONFUSIONS_SHOWN, _STREAMS_SHOWN = 10, 12, 5, 3
_NOTABLE_LAG_MS = 100


def format_report(report: Report) -> str:
    parts = (
        _list_domains(report),
        _list_classes(report.details),
        _list_confusions(report.details),
        _list_load(report),
        _list_findings(report),
    )
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in parts)))


def _list_domains(report: Report) -> Iterator[str]:
    rows = list(report.domains.items())
    if len(rows) > 1:
        rows.append(("all", report.overall))
    width = max(len("domain"), *(len(name) for name, _ in rows))
    if report.overall.accuracy:
        title = "first order" if report.verdict and report.verdict.orders > 1 else ""
        yield f"{title:<{width + 17}}   {' accuracy ':-^22}   {' class-mean ':-^22}"
    columns = "   source  adapted   gain" * 2 if report.overall.accuracy else ""
    yield f"{'domain':<{width}}  images  changed{columns}"
    for name, scores in rows:
        line = f"{name:<{width}}  {scores.images:>6}  {scores.changed:>6.1f}%"
        for pair in filter(None, (scores.accuracy, scores.class_mean_accuracy)):
            line += (
                f"   {pair.source:>6.1f}  {pair.adapted:>7.1f}  {pair.adapted - pair.source:>+5.1f}"
            )
        yield line


def _list_classes(details: Details) -> Iterator[str]:
    if not (shown := details.classes[:_CLASSES_SHOWN]):
        return
    width = max(len("class"), *(len(each.label) for each in shown))
    yield f"{'':<{width + 8}}   {' recall ':-^15}   {' precision ':-^15}"
    yield f"{'class':<{width}}  images{'   source  adapted' * 2}"
    for each in shown:
        values = (*vars(each.recall).values(), *vars(each.precision).values())
        cells = "".join(f"{'-' if value is None else f'{value:.1f}':>9}" for value in values)
        yield f"{each.label:<{width}}  {each.images:>6}{cells}"
    yield from _count_hidden(details.classes, _CLASSES_SHOWN)


def _list_confusions(details: Details) -> Iterator[str]:
    if not (shown := details.confusions[:_CONFUSIONS_SHOWN]):
        return
    names = [f"{each.truth} taken for {each.answer}" for each in shown]
    width = max(len("commonest errors"), *map(len, names))
    yield f"{'commonest errors':<{width}}   source  adapted"
    for name, each in zip(names, shown, strict=True):
        yield f"{name:<{width}}{each.images.source:>9.0f}{each.images.adapted:>9.0f}"


def _list_load(report: Report) -> Iterator[str]:
    latencies = ", ".join(f"{name} {value:,.0f} ms" for name, value in report.latency_ms.items())
    yield f"throughput  {report.images_per_second:.1f} images/s over {report.seconds:.1f} s"
    yield f"latency     {latencies}"
    yield f"errors      {sum(report.errors.values())} in {report.requests} requests"
    yield from (f"  {count} x {error}" for error, count in report.errors.items())
    if report.labels_given:
        yield f"feedback    {report.labels_given} labels"
    if report.client_lag_ms > _NOTABLE_LAG_MS:
        yield f"client lag  replay itself sent up to {report.client_lag_ms:,.0f} ms late"
    if skipped := [f"  {path}: {why}" for path, why in report.skipped.items()]:
        yield f"skipped     {len(skipped)} unreadable, or not images"
        yield from (*skipped[:_SKIPPED_SHOWN], *_count_hidden(skipped, _SKIPPED_SHOWN))


def _list_findings(report: Report) -> Iterator[str]:
    statuses = [f"status      {each.status}: {each.reason}" for each in report.streams]
    yield from (*statuses[:_STREAMS_SHOWN], *_count_hidden(statuses, _STREAMS_SHOWN))
    if pair := report.details.calibration:
        yield (
            f"calibration confidence is off by {pair.source.error:.1f} points for the source, "
            f"and {pair.adapted.error:.1f} adapted"
        )
    if unknown := report.details.unknown:
        auroc = "" if unknown.auroc is None else f"; unfamiliar has an AUROC of {unknown.auroc:.2f}"
        yield (
            f"unknown     of {unknown.images} images, {unknown.sure.source:.0f}% are over {SURE} "
            f"for the source, and {unknown.sure.adapted:.0f}% adapted{auroc}"
        )
    if losses := report.classes_that_lost.items():
        words = (f"{name} {pair.source:.0f} to {pair.adapted:.0f}" for name, pair in losses)
        yield f"lost most   {', '.join(words)}"
    if verdict := report.verdict:
        yield from (f"gain        {name} {gain}" for name, gain in verdict.list_gains().items())
        yield f"verdict     {verdict.sentence}"


def _count_hidden(items: Sequence[object], shown: int) -> list[str]:
    return [f"  and {len(items) - shown} more, which --json lists"] if len(items) > shown else []
