"""Defaults and choices. Free of torch, so that a command line can show them at once."""

from collections.abc import Collection
from typing import NamedTuple

from acclimate.errors import SettingError

MODEL = "resnet50.a1_in1k"
GENERIC = "vit_small_patch14_dinov2.lvd142m"
METHOD = "consensus"
STREAM = "default"
URL = "http://localhost:8000"
TOP_K = 5
SUGGESTIONS = 10
BANK_CAPACITY = 2048
# With fewer images, chance alone can look like clusters. The web page quotes it.
FEWEST_TO_ADAPT = 56
MAX_STREAMS = 100_000
STREAM_MEMORY_MB = 4096
MAX_STREAM_NAME = 128

PRECISIONS = ("auto", "fp32", "bf16", "int8")
OUTPUTS = ("auto", "logits", "probabilities", "sigmoid")
SEARCHES = ("torch", "faiss")
METHODS = {
    "source": "acclimate.methods.source:Source",
    "knn": "acclimate.methods.knn:Knn",
    "robust-knn": "acclimate.methods.robust_knn:RobustKnn",
    "lame": "acclimate.methods.lame:Lame",
    "consensus": "acclimate.methods.consensus:Consensus",
}
METHODS_ON_SOURCE_FEATURES = ("knn", "robust-knn", "lame")
NO_LEARNER = "none"
LEARNERS = {
    "pstarc": "acclimate.learners.pstarc:Pstarc",
    "bn": "acclimate.learners.bn:Bn",
    "tent": "acclimate.learners.tent:Tent",
    "roid": "acclimate.learners.roid:Roid",
}
STEP_IMAGES = 64
MAX_STEP_IMAGES = 256


class StreamKey(NamedTuple):
    owner: str
    name: str


def check_choice(setting: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise SettingError(f"Unknown {setting} {value!r}: use one of {', '.join(choices)}.")
    return value


def check_count(setting: str, value: int) -> int:
    if value < 1:
        raise SettingError(f"{setting} must be at least 1, not {value}.")
    return value


def check_range(setting: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise SettingError(f"{setting} must be from {lowest:g} to {highest:g}, not {value}.")


def check_stream_name(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 1 <= len(name) <= MAX_STREAM_NAME):
        raise SettingError(f"A stream's name must be 1 to {MAX_STREAM_NAME} printable characters.")
    return name
