"""What a caller gets back for each image. Free of torch, for the client's sake."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClassScore:
    label: str
    class_index: int
    confidence: float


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

    @property
    def changed(self) -> bool:
        return self.adapted.class_index != self.source.class_index
