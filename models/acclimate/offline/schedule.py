"""The choices of a retraining. Free of torch, so that a command line can show them at once."""

from dataclasses import dataclass

RECIPES = {"base": "acclimate.offline.recipes:Base", "guided": "acclimate.offline.recipes:Guided"}
VOTING_METHODS = ("knn", "robust-knn", "consensus")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    recipe: str = "base"
    method: str = "consensus"
    epochs: int = 8
    batch_size: int = 32
    learning_rate: float | None = None
    seed: int = 0
