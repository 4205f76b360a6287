"""What a replay is aimed at: models in this process, or a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from acclimate import ModelInfo, Prediction


@dataclass(frozen=True)
class Answer:
    id: str
    source: int
    adapted: int

    @classmethod
    def of(cls, prediction: Prediction) -> Self:
        return cls(prediction.id, prediction.source.class_index, prediction.adapted.class_index)


class Target(Protocol):
    """A failed request raises `AcclimateError`, and `BadImagesError` where images are at fault."""

    async def describe_model(self) -> ModelInfo: ...

    async def open_stream(self, stream: str) -> None: ...

    async def predict(self, images: Sequence[bytes], stream: str) -> list[Answer]: ...

    async def suggest(self, count: int, stream: str) -> list[str]: ...

    async def feedback(self, labels: Mapping[str, int], stream: str) -> None: ...

    async def forget(self, stream: str) -> None: ...

    async def aclose(self) -> None: ...
