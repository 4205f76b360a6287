"""Sums a stream up in one word, and one sentence. docs/signals.md lists the words.

The sentence is a metric's label, so it holds no figure that keeps changing.
"""

from acclimate.options import FEWEST_TO_ADAPT
from acclimate.types import TROUBLES, MeasuredAccuracy, Signals, StreamInfo

_MOSTLY_REPEATS = 0.9
_MANY_UNFAMILIAR = 0.1
_NOTABLE_CHANGE = 0.02
_FEWEST_BROKEN = 5
# Less is what is left of a change that has been undone.
_LASTING_DISTANCE = 0.1
_FROZEN = "It is frozen, so it learns nothing from the images that it answers"


def find_status(info: StreamInfo, harm: str | None, trust: float) -> tuple[str, str]:
    """`harm` is what the labels showed, and `trust` is the method's."""
    if harm:
        return "harm", f"{harm}, so your model's own answers are served until shadow is turned off."
    if not (signals := info.signals):
        if info.frozen:
            return "frozen", f"{_FROZEN}."
        return "warming_up", "It has had no image yet."
    status, reason = _judge(info, signals, trust)
    notes = [_describe_drift(signals), _describe_loss(info.measured_accuracy)]
    return status, "; ".join([reason, *filter(None, notes)]) + "."


def find_trouble(info: StreamInfo, *, is_audited: bool) -> str | None:
    """`is_audited` says whether an audit has been drawn since the images last changed."""
    if info.status in TROUBLES:
        return info.status
    if not (drift := info.signals and info.signals.drift):
        return None
    gain = info.measured_accuracy and info.measured_accuracy.gain
    if is_audited and gain and gain.low > 0:
        return None
    has_changed = drift.changes > 0 and drift.distance >= _LASTING_DISTANCE
    return "changed" if (drift.kind == "images" if drift.kind else has_changed) else None


def _judge(info: StreamInfo, signals: Signals, trust: float) -> tuple[str, str]:
    if signals.repeated_share >= _MOSTLY_REPEATS and info.images >= FEWEST_TO_ADAPT:
        return "repeating", "Its latest images repeat earlier ones, as those of a stuck camera do"
    if info.frozen:
        return "frozen", _FROZEN
    # Without a reference, a rare class can look as unfamiliar.
    if signals.unfamiliar_share >= _MANY_UNFAMILIAR and signals.drift.kind:
        return "unfamiliar", "Many of the recent images look like none of the classes"
    if signals.changed_share >= _NOTABLE_CHANGE:
        return "adapting", "Adaptation is changing some of your model's answers"
    is_young = info.bank_size < FEWEST_TO_ADAPT and info.method != "source"
    if info.method == "source" and info.learner == "none":
        cause = "its method is source"
    elif trust > 0 or info.method != "consensus":
        cause = "adaptation agrees with your model"
    elif is_young:
        cause = f"it has fewer than {FEWEST_TO_ADAPT} images"
    else:
        cause = "the images do not form clear clusters of several classes"
    reason = f"{'Little' if signals.changed_share else 'Nothing'} is being changed, because {cause}"
    drift = signals.drift
    if drift.kind == "images" or (drift.kind is None and drift.changes):
        return "shifted", reason
    if drift.kind == "class_mix":
        return "class_mix_changed", reason
    return "warming_up" if is_young else "unchanged", reason


def _describe_drift(signals: Signals) -> str | None:
    drift = signals.drift
    if drift.kind is None and drift.change_points:
        return "the images or their class mix have changed since the stream began"
    return {
        "images": "the images differ from the reference",
        "class_mix": "only the class mix differs from the reference",
    }.get(drift.kind or "")


def _describe_loss(measured: MeasuredAccuracy | None) -> str | None:
    worst = measured.classes[0] if measured and measured.classes else None
    if not worst or worst.broken < _FEWEST_BROKEN + 2 * worst.fixed:
        return None
    return f"labels show that it misses {worst.label!r} more often than your model does"
