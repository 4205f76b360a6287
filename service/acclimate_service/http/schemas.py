"""The shapes of requests and replies, as the OpenAPI docs show them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    create_model,
    field_validator,
    model_validator,
)

from acclimate import Prediction, StreamInfo, options
from acclimate.types import MapPoint, Moment, StoredImage, TrueLabel

_PROBLEMS_SHOWN = 3


class Strict(BaseModel):
    # A misspelt `stream` must not send one customer's images to another's bank.
    model_config = ConfigDict(extra="forbid")


class NoQuery(Strict):
    pass


class StreamQuery(Strict):
    stream: str = Field(options.STREAM, description="Each stream adapts on its own.")


class ListQuery(Strict):
    search: str = Field("", description="Only names that hold this text, in any letter case.")
    limit: int | None = Field(None, ge=1, le=10**9)
    order: Literal["name", "trouble"] = Field("name", description="Or the worst trouble first.")


class ImagesQuery(StreamQuery):
    count: int = Field(12, ge=1, le=256)
    unfamiliar: bool = Field(False, description="Only those that look like none of the classes.")


class ImageList(BaseModel):
    stream: str
    images: list[StoredImage]


class ReferenceImage(BaseModel):
    id: str = Field(description="For /thumbnails/{id}.")
    label: str


class ReferenceImages(BaseModel):
    images: list[ReferenceImage]


class PredictQuery(StreamQuery):
    top_k: int = Field(options.TOP_K, ge=1, description="How many classes to list in `top`.")
    explain: bool = Field(False, description="Add the neighbours that decided each answer.")
    learn: bool = Field(True, description="With false, the images leave no trace in the stream.")


class SuggestionsQuery(StreamQuery):
    count: int = Field(options.SUGGESTIONS, ge=1, le=256)
    purpose: Literal["teach", "audit"] = Field(
        "teach", description="An audit is a random sample of the changed answers."
    )


class Suggestions(BaseModel):
    stream: str
    ids: list[str] = Field(description="Most worth labelling first.")
    images: list[StoredImage] = Field(description="The same, with the classes they were given.")


class GivenLabel(Strict):
    id: str | None = None
    name: str | StrictInt | None = Field(None, description="In the place of the id.")
    label: Annotated[str, Field(max_length=1024)] | StrictInt | None = Field(
        description="A class's name, WordNet id or index, or `unknown` for an image of no class. "
        "null withdraws the image's label."
    )

    @property
    def key(self) -> str:
        return self.id or str(self.name)

    @model_validator(mode="after")
    def _check_identified(self) -> Self:
        if not self.id and self.name is None:
            raise ValueError("give the image's id or name")
        return self


class LabelList(BaseModel):
    labels: list[TrueLabel]


class Feedback(Strict):
    labels: list[GivenLabel]

    @field_validator("labels")
    @classmethod
    def _check_one_label_each(cls, labels: list[GivenLabel]) -> list[GivenLabel]:
        seen: dict[str, object] = {}
        for each in labels:
            if seen.setdefault(each.key, each.label) != each.label:
                raise ValueError(f"the image {each.key[:64]!r} has two different labels")
        return labels


class PredictReply(BaseModel):
    stream: str
    predictions: list[Prediction]


_STREAM_ONLY = {
    "classes": "The classes that can occur.",
    "priors": "The expected share of each class.",
    "costs": "What it costs to miss each class; by default 1.",
    "frozen": "Keep answering as now, and learn nothing.",
    "copy_of": "Start a new stream from what this one has learned.",
}


def _describe_override(name: str) -> Any:
    if name in _STREAM_ONLY:
        return Field(None, description=_STREAM_ONLY[name])
    details = options.Options.__dataclass_fields__[name].metadata
    examples = list(details.get("choices", ())) or None
    return Field(None, description=details["meaning"], examples=examples)


_overrides: dict[str, Any] = {
    name: (kind, _describe_override(name))
    for name, kind in options.Overrides.__annotations__.items()
}
StreamSettings = create_model(
    "StreamSettings", __config__=ConfigDict(extra="forbid", strict=True), **_overrides
)


class StreamList(BaseModel):
    streams: list[StreamInfo]


class NewSettings(Strict):
    shadow: StrictBool


class Settings(BaseModel):
    shadow: bool
    thumbnails: bool
    learners: list[str] = [options.NO_LEARNER, *options.LEARNERS]


class History(BaseModel):
    stream: str
    history: list[Moment]


class Map(BaseModel):
    stream: str
    points: list[MapPoint]


class Health(BaseModel):
    status: str


class BadImage(BaseModel):
    index: int
    filename: str | None
    reason: str


class Problem(BaseModel):
    detail: str
    code: str = Field(description="The kind of error, for programs.")
    images: list[BadImage] | None = None


def describe_problems(errors: Sequence[Mapping[str, Any]]) -> str:
    """pydantic's errors in a few words. Its own form would echo the whole payload."""
    problems = [
        f"{'.'.join(str(part)[:50] for part in error['loc']) or 'body'}: {_reword(error)}"
        for error in errors[:_PROBLEMS_SHOWN]
    ]
    return "; ".join(problems) + "."


def _reword(error: Mapping[str, Any]) -> str:
    return "there is no such name" if error["type"] == "extra_forbidden" else str(error["msg"])
