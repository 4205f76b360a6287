"""The shapes of requests and replies, as the OpenAPI docs show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from acclimate import Prediction, StreamInfo, options

_PROBLEMS_SHOWN = 3


class _Strict(BaseModel):
    # A misspelt `stream` must not send one customer's images to another's bank.
    model_config = ConfigDict(extra="forbid")


class StreamQuery(_Strict):
    stream: str = Field(options.STREAM, description="Each stream adapts on its own.")


class PredictQuery(StreamQuery):
    top_k: int = Field(options.TOP_K, ge=1, description="How many classes to list in `top`.")


class PredictReply(BaseModel):
    stream: str
    predictions: list[Prediction]


class StreamSettings(_Strict):
    method: str | None = Field(None, examples=list(options.METHODS))


class StreamList(BaseModel):
    streams: list[StreamInfo]


class ModelInfo(BaseModel):
    model: str
    generic: list[str]
    method: str
    device: str
    precision: str
    labels: Sequence[str]
    aliases: Sequence[Sequence[str]] = Field(description="Other names of each class, if known.")


class Health(BaseModel):
    status: str


class BadImage(BaseModel):
    index: int
    filename: str | None
    reason: str


class Problem(BaseModel):
    detail: str
    images: list[BadImage] | None = None


def describe_problems(errors: Sequence[Mapping[str, Any]]) -> str:
    """pydantic's findings in a few words. Its own form would echo the whole payload."""
    problems = [
        f"{'.'.join(str(part)[:50] for part in error['loc']) or 'body'}: {error['msg']}"
        for error in errors[:_PROBLEMS_SHOWN]
    ]
    return "; ".join(problems) + "."
