"""What a replay is aimed at: models in this process, or a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from acclimate import ModelInfo, Prediction, StreamInfo


@dataclass(frozen=True)
class Answer:
    id: str
    source: int
    adapted: int
    source_confidence: float
    adapted_confidence: float
    unfamiliar: float

    @classmethod
    def of(cls, prediction: Prediction) -> Self:
        source, adapted = prediction.source, prediction.adapted
        return cls(
            prediction.id,
            source.class_index,
            adapted.class_index,
            source.confidence,
            adapted.confidence,
            prediction.unfamiliar,
        )


class Target(Protocol):
    """A failed request raises `AcclimateError`, and `BadImagesError` where images are at fault."""

    async def describe_model(self) -> ModelInfo: ...

    def start_order(self, number: int, orders: int) -> None:
        """Each order sends the same images."""

    async def open_stream(self, stream: str) -> None: ...

    async def describe(self, stream: str) -> StreamInfo: ...

    async def predict(
        self, images: Sequence[bytes], stream: str, logits: Any = None
    ) -> list[Answer]: ...

    async def suggest(self, count: int, stream: str) -> list[str]: ...

    async def feedback(self, labels: Mapping[str, int], stream: str) -> None: ...

    async def forget(self, stream: str) -> None: ...

    async def aclose(self) -> None: ...
