"""What a caller is told of images, streams and models. Free of torch, for the client's sake."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STATUSES = (
    "harm",
    "repeating",
    "warming_up",
    "unfamiliar",
    "frozen",
    "adapting",
    "shifted",
    "class_mix_changed",
    "unchanged",
)

TROUBLES = ("harm", "repeating", "unfamiliar", "changed")
"""The worst first."""


class StreamKey(NamedTuple):
    owner: str
    """The name of an API key. Owners do not see each other's streams."""
    name: str


@dataclass(frozen=True)
class ClassScore:
    label: str
    class_index: int
    confidence: float
    top: list[ClassScore] | None = field(default=None, compare=False, repr=False)
    """Under a prediction's `source` and `adapted`: that answer's own likeliest classes."""


@dataclass(frozen=True)
class Neighbour:
    id: str
    weight: float


@dataclass(frozen=True)
class Prediction:
    id: str
    label: str
    class_index: int
    confidence: float
    top: list[ClassScore]
    source: ClassScore
    """What the unadapted model said."""
    adapted: ClassScore
    """What adaptation made of it."""
    shadow: bool
    """If so, the answer in `label` and `top` is the source's. If not, it is the adapted one."""
    neighbours: list[Neighbour] | None = None
    """With `explain`: the stored images that weighed most in the adapted answer."""
    unfamiliar: float = 0.0
    """From 0 to 1: how much the image looks like none of the model's classes."""
    name: str | None = field(default=None, compare=False)
    """The caller's own, or else its file's."""

    @property
    def changed(self) -> bool:
        return self.adapted.class_index != self.source.class_index


@dataclass(frozen=True)
class Drift:
    distance: float
    """Of the recent images from the stream's first ones, in units of their own spread."""
    changes: int
    change_points: list[int]
    """The stream's count of images when each of the last ten changes was noticed."""
    from_reference: float | None = None
    """Their distance from the reference, beyond what any class mix explains."""
    class_mix_from_reference: float | None = None
    """The share of the answers that would have to change class to match the reference's mix."""
    kind: str | None = None
    """What differs from the reference: images, class_mix or none."""


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    error: float
    """The truth is within this of `accuracy` nine times in ten."""


@dataclass(frozen=True)
class EstimatedAccuracy:
    source: Estimate
    adapted: Estimate | None
    """None only in what an earlier release has stored."""


@dataclass(frozen=True)
class Gain:
    """In accuracy, of the adapted answers over the model's own, from -1 to 1."""

    value: float
    low: float
    high: float
    """With `low`, a 95% interval that stays valid however often it is looked at."""
    audit_labels: int
    images_since_audit: int = 0
    """Distinct ones that have come since the last draw. The audit does not speak for them."""


@dataclass(frozen=True)
class ClassRecall:
    """Of the labelled images of one class."""

    label: str
    class_index: int
    labels: int
    source: float
    adapted: float
    fixed: int
    """Those that only the adapted answer had right."""
    broken: int
    """Those that only the model's own had right."""


@dataclass(frozen=True)
class MeasuredAccuracy:
    """On the images labelled through feedback, by the answers that they first got."""

    labels: int
    source: float
    adapted: float
    gain: Gain | None = None
    """On all the answers, not only the labelled ones."""
    classes: list[ClassRecall] = field(default_factory=list)
    """Those that lost most come first."""


@dataclass(frozen=True)
class ClassShare:
    label: str
    class_index: int
    source: float
    adapted: float


@dataclass(frozen=True)
class Change:
    source: str
    adapted: str
    share: float


@dataclass(frozen=True)
class Signals:
    """Shares and accuracies are from 0 to 1, over the most recent images."""

    window: int
    """How many images that is."""
    drift: Drift
    estimated_accuracy: EstimatedAccuracy | None
    """None where there is no basis for one."""
    changed_share: float
    class_mix: list[ClassShare]
    commonest_changes: list[Change]
    repeated_share: float = 0.0
    """Of the images since the last renewal: repeats and near-duplicates, as of a frozen camera."""
    no_estimate_reason: str | None = None
    unfamiliar_share: float = 0.0
    """Of the images, those with an `unfamiliar` over a half."""
    skipped_share: float = 0.0
    """Those that were answered without the extractor."""


@dataclass(frozen=True)
class StreamInfo:
    """Stores hold it as JSON, so a new field needs a default."""

    name: str
    method: str
    bank_size: int
    bank_capacity: int
    labels: int
    """Images labelled through feedback."""
    images: int
    changed: int
    """Adapted answers that differed from the source model's."""
    learner: str
    guard: bool
    step_images: int
    learning_rate: float | None
    steps: int
    rollbacks: int
    learner_in_use: bool
    """Whether the answers now come from the learner's weights."""
    shadow: bool = False
    """Whether the source's answers are returned, with the adapted ones beside them."""
    own_shadow: bool | None = None
    """What was set for this stream. With None, it follows the server."""
    signals: Signals | None = None
    """None before the first image."""
    measured_accuracy: MeasuredAccuracy | None = None
    overrides: list[str] | None = None
    """The settings that were given for this stream. The others follow the server's."""
    predictors: list[str] | None = None
    """What the answers now come from: source or renormalised, and reference and feedback."""
    status: str | None = None
    """One of STATUSES. None in a list, for a stream that only an earlier release has used."""
    reason: str | None = None
    classes: list[str] | None = None
    """Those that can occur, if not all can."""
    priors: dict[str, float] | None = None
    costs: dict[str, float] | None = None
    frozen: bool = False
    copy_of: str | None = None
    trouble: str | None = None
    """One of TROUBLES, if someone should look at the stream."""
    trouble_since: float | None = field(default=None, compare=False)
    """Seconds since 1970."""


@dataclass(frozen=True)
class Moment:
    """A stream's signals at one time."""

    images: int
    time: float
    """Seconds since 1970."""
    drift: float
    changed_share: float
    source_accuracy: float | None
    adapted_accuracy: float | None


@dataclass(frozen=True)
class StoredImage:
    id: str
    source: int
    adapted: int
    label: int | None
    """The class given as feedback."""
    name: str | None = field(default=None, kw_only=True)
    has_thumbnail: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class TrueLabel:
    id: str
    name: str | None
    label: str | int
    """A class's name, or `unknown`. Where two classes share a name, the index."""


@dataclass(frozen=True)
class MapPoint(StoredImage):
    x: float
    y: float


@dataclass(frozen=True)
class ReferenceInfo:
    images: int
    """The distinct ones that are in use."""
    classes: int
    """How many of the model's classes they cover."""
    accuracy: float | None
    """The unadapted model's on them, from 0 to 1. None if it is external, with no scores."""

    def __str__(self) -> str:
        return (
            f"{self.images:,} image{'s' * (self.images > 1)} of {self.classes:,} "
            f"class{'es' * (self.classes > 1)}"
        ) + ("" if self.accuracy is None else f"; the model gets {self.accuracy:.1%} right")


@dataclass(frozen=True)
class ModelInfo:
    model: str
    generic: list[str]
    method: str
    learner: str
    device: str
    precision: str
    engines: list[str]
    """What runs the model, and then each extractor."""
    labels: Sequence[str]
    aliases: Sequence[Sequence[str]]
    """Other names of each class, if known."""
    weights: str = ""
    """Which ones are served: a name or a file, and which of a checkpoint's sets."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    assumed_preprocessing: list[str] = field(default_factory=list)
    """The fields of it that neither the model's files nor the user gave."""
    outputs: str = ""
    """How the model's outputs are read."""
    shadow_engine: str = ""
    """What runs the model for streams in shadow mode."""
    bit_depth: int | None = None
    bands: list[int] | None = None
    reference: ReferenceInfo | None = None
    fingerprint: str = ""
    """Of the weights and preprocessing. Stores and the prediction log carry it."""
