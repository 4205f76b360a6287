"""Settings, their defaults and their limits. Free of torch, so that a command line starts at once.

Each setting is declared here, once. `Adapter`'s keywords, the command line's options and the
environment's variables all follow from these fields.
"""

import math
import os
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from pathlib import PurePath
from typing import Any, Literal, Self, TypedDict
from uuid import UUID

from acclimate.errors import SettingError

type PathLike = str | os.PathLike[str]
type GivenLabels = PathLike | Sequence[str] | Mapping[Any, Any] | None

MODEL = "resnet50.a1_in1k"
GENERIC = "vit_small_patch14_dinov2.lvd142m"
EXTERNAL = "external"
"""As the model: the caller runs it, and sends its scores."""
METHOD = "consensus"
STREAM = "default"
URL = "http://localhost:8000"
DEFAULT = "default"
"""Takes back a stream's own setting."""
UNKNOWN = "unknown"
"""The label of an image that is of none of the model's classes."""
PURPOSES = ("teach", "audit")
TOP_K = 5
SUGGESTIONS = 10
BANK_CAPACITY = 2048
# With fewer images, chance alone can look like clusters. The web page quotes it.
FEWEST_TO_ADAPT = 56
MAX_STREAM_NAME = 128
MAX_IMAGE_NAME = 1024
NO_FILE_NAMES = ("-", "blob", "upload")
"""What curl, browsers and httpx call an upload that has no name."""
MAX_PIXELS = 80_000_000
PRECISIONS = ("auto", "fp32", "bf16", "int8")
OUTPUTS = ("auto", "logits", "probabilities", "sigmoid")
ACTIVATIONS = ("relu", "gelu", "silu", "leaky_relu", "hardswish", "tanh", "none")
SEARCHES = ("torch", "faiss")
METHODS = {
    "source": "acclimate.methods.source:Source",
    "knn": "acclimate.methods.knn:Knn",
    "robust-knn": "acclimate.methods.robust_knn:RobustKnn",
    "lame": "acclimate.methods.lame:Lame",
    "consensus": "acclimate.methods.consensus:Consensus",
}
NO_LEARNER = "none"
LEARNERS = {
    "pstarc": "acclimate.learners.pstarc:Pstarc",
    "bn": "acclimate.learners.bn:Bn",
    "tent": "acclimate.learners.tent:Tent",
    "roid": "acclimate.learners.roid:Roid",
}
VOTING_METHODS = ("knn", "robust-knn", "consensus")
RECIPES = {"base": "acclimate.offline.recipes:Base", "guided": "acclimate.offline.recipes:Guided"}


def setting[T](default: T, meaning: str = "", **details: Any) -> T:
    """A dataclass field. `choices`, `low` and `high` are checked; `kind` and `metavar` say how
    it is written on a command line.
    """
    return field(default=default, metadata={"meaning": meaning, **details})


@dataclass(frozen=True)
class Checked:
    def __post_init__(self) -> None:
        for each in fields(self):
            value, details = getattr(self, each.name), each.metadata
            if value is None and each.default is None:
                continue
            if "choices" in details:
                check_choice(each.name, value, details["choices"])
            elif "low" in details:
                check_range(each.name, value, details["low"], details.get("high", math.inf))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """From those of the values that it has a field for."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})


@dataclass(frozen=True)
class ModelOptions(Checked):
    model: PathLike | Callable[..., Any] = setting(
        MODEL,
        "Your model: a name, a folder, a file, a model server's URL, MODULE:NAME, or external.",
    )
    _: KW_ONLY
    checkpoint: PathLike | None = setting(
        None, "Weights for the architecture in --model.", metavar="FILE"
    )
    checkpoint_key: str | None = setting(
        None, "Which of the checkpoint's sets of weights to use, such as state_dict.", metavar="KEY"
    )
    head_activation: str | None = setting(
        None, "The activation between the layers of a checkpoint's own head.", choices=ACTIVATIONS
    )
    model_version: str | None = setting(
        None,
        "A version of your choice, for a model whose weights acclimate cannot see.",
        metavar="TEXT",
    )
    model_timeout: float = setting(30.0, "Seconds to wait for a model server.", low=1e-3, high=3600)
    labels: GivenLabels = setting(
        None, "Class names: one per line, or CSV, JSON or YAML.", metavar="FILE"
    )
    preprocessing: Any = setting(
        None,
        'What the model was trained with, such as \'{"size": 224, "mean": 0.5, "std": 0.5}\'.',
        metavar="JSON|imagenet",
    )
    outputs: str = setting("auto", "How to read the model's outputs.", choices=OUTPUTS)
    bit_depth: int | None = setting(
        None, "The camera's bit depth, for 16-bit files that do not state it.", kind=int
    )
    bands: Sequence[int] | None = setting(
        None, "Which bands of a TIFF or JPEG 2000 to use.", metavar="R,G,B"
    )
    generic: PathLike | Sequence[PathLike] = setting(
        (GENERIC,), "The feature extractor: a timm backbone. Repeat it to use several."
    )
    reference: PathLike | None = setting(
        None,
        "Labelled images from the model's own domain: class folders, or a CSV.",
        metavar="PATH",
    )
    check_reference: bool = setting(True, "Refuse a model that is near chance on the reference.")
    device: str = setting("auto", "Where the models run: auto, cpu, cuda or cuda:N.")
    precision: str = setting(
        "auto", "auto picks the fastest that agrees with fp32.", choices=PRECISIONS
    )
    decode_memory: int = setting(2048, "MiB for all the images being decoded.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.generic:
            raise SettingError(f"Give at least one generic extractor, such as {GENERIC}.")


class Overrides(TypedDict, total=False):
    """What is set for one stream. In a change, None leaves a setting as it is."""

    method: str | None
    learner: str | None
    guard: bool | None
    step_images: int | None
    learning_rate: float | None
    shadow: bool | Literal["default"] | None
    classes: list[str | int] | Literal["default"] | None
    priors: dict[str, float] | Literal["default"] | None
    costs: dict[str, float] | Literal["default"] | None
    frozen: bool | None
    copy_of: str | None


@dataclass(frozen=True, kw_only=True)
class StreamSettings(Checked):
    method: str = setting(METHOD, "How answers are adapted.", choices=METHODS)
    learner: str = setting(
        NO_LEARNER,
        "Trains a copy of the model for each stream.",
        choices=ChainMap(LEARNERS, {NO_LEARNER: ""}),
    )
    guard: bool = setting(True, "Undo a learner's harmful steps, and use it only once it helps.")
    step_images: int = setting(32, "Images per step of a learner.", low=2, high=256)
    learning_rate: float | None = setting(
        None,
        "The learner's rate. Each learner has its own default.",
        kind=float,
        low=1e-12,
        high=1e6,
    )

    def override(self, overrides: Mapping[str, Any]) -> StreamSettings:
        # One learner's rate means nothing to another.
        is_other = overrides.get("learner", self.learner) != self.learner
        rate = None if is_other else self.learning_rate
        return StreamSettings.pick({**vars(self), "learning_rate": rate, **overrides})


@dataclass(frozen=True, kw_only=True)
class Options(StreamSettings, ModelOptions):
    bank_capacity: int = setting(
        BANK_CAPACITY, "How many images' features each stream keeps.", low=1
    )
    answers_kept: int = setting(
        250_000, "How many of a stream's latest images can still be labelled.", low=0
    )
    prediction_log: PathLike | None = setting(
        None, "Appends each prediction, as JSON lines.", metavar="FILE"
    )
    max_streams: int = setting(100_000, "The most streams that can exist.", low=1)
    stream_memory: int = setting(4096, "MiB of memory for all streams together.", low=1)
    step_memory: int = setting(4096, "MiB for a learner's step. A larger step is cut down.", low=1)
    search: str = setting("torch", "The library for neighbour search.", choices=SEARCHES)
    renormalise: bool = setting(True, "Try the model with each stream's BatchNorm statistics.")
    shortcut: bool = setting(True, "Skip the extractor where it would not change the answer.")
    shadow: bool = setting(False, "Return the model's own answers, and adapt beside them.")
    thumbnails: bool = setting(False, "Keep small pictures in memory, for the web page.")


@dataclass(frozen=True, kw_only=True)
class Schedule(Checked):
    """Of an offline retraining."""

    recipe: str = setting("base", "The training loss.", choices=RECIPES)
    method: str = setting(METHOD, "How the pseudolabels are made.", choices=VOTING_METHODS)
    epochs: int = setting(8, low=1)
    batch_size: int = setting(32, low=2)
    learning_rate: float | None = setting(
        None,
        "By default, 0.02 for a model with BatchNorm, and 0.002 for any other.",
        kind=float,
        low=1e-12,
    )
    seed: int = setting(0, low=0)


class Quota:
    """A limit that several owners share. Half of it is reserved for them, in equal parts."""

    def __init__(self, limit: int, owners: Collection[str] = ("",)) -> None:
        self.limit, self.owners = limit, owners
        self.used = Counter[str]()
        self._share = min(math.ceil(limit / 2 / len(owners)), limit // len(owners))

    def allows(self, owner: str, amount: int, used: Counter[str] | None = None) -> bool:
        used = self.used if used is None else used
        if used[owner] + amount <= self._share:
            return True
        reserved = sum(max(0, self._share - used[o]) for o in self.owners if o != owner)
        return used.total() + reserved + amount <= self.limit

    def describe(self, unit: str, scale: int = 1) -> str:
        share = "This key's share of the" if len(self.owners) > 1 else "The"
        return f"{share} limit of {self.limit // scale} {unit} is reached"


def check_choice(setting: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise SettingError(f"Unknown {setting} {value!r}: use one of {', '.join(choices)}.")
    return value


def check_range(setting: str, value: float, lowest: float, highest: float = math.inf) -> None:
    if not lowest <= value <= highest:
        allowed = f"from {lowest:g} to {highest:g}" if highest < math.inf else f"at least {lowest}"
        raise SettingError(f"{setting} must be {allowed}, not {value}.")


def check_stream_name(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 1 <= len(name) <= MAX_STREAM_NAME):
        raise SettingError(f"A stream's name must be 1 to {MAX_STREAM_NAME} printable characters.")
    return name


def check_image_names(names: object, images: int) -> list[str | None]:
    """A number stands for its digits."""
    given: list[Any] = (
        [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    )
    if len(given) != images:
        raise SettingError(f"names has {len(given)} items, for {images} images.")
    given = [
        str(each) if isinstance(each, Integral | UUID | os.PathLike) else each for each in given
    ]
    for each in given:
        if not (each is None or (isinstance(each, str) and 1 <= len(each) <= MAX_IMAGE_NAME)):
            raise SettingError(
                f"In names, each must be a text of 1 to {MAX_IMAGE_NAME} characters."
            )
    return [each and each.encode(errors="replace").decode() for each in given]


def name_file(image: object) -> str | None:
    """The name that an image has by default."""
    name = PurePath(image).name if isinstance(image, str | os.PathLike) else None
    return check_image_names([name[-MAX_IMAGE_NAME:] if name else None], 1)[0]


def hide_password(address: str) -> str:
    """Of a URL, its query too, where cameras and signed links have theirs."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", address) if "://" in address else address
