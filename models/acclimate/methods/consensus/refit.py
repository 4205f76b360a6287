"""The result of one refit on the whole bank, and its stored form."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import Tensor

from acclimate.bank import BankView, State
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.feedback import LabelledRows
from acclimate.methods.consensus.ridge import Ridge
from acclimate.methods.consensus.runs import Runs
from acclimate.methods.consensus.self_training import Fit, Round
from acclimate.methods.consensus.statistics import Statistics


@dataclass(frozen=True)
class Refit:
    """Nothing is fitted that would not be used."""

    clock: int
    label_revision: int
    centre: Tensor
    statistics: Statistics
    labelled: LabelledRows | None
    fit: Fit | None = None
    runs: Runs | None = None

    def save(self) -> State:
        notes = {
            "clock": self.clock,
            "label_revision": self.label_revision,
            "survey": {
                name: value for name, value in vars(self.statistics).items() if name != "bias"
            },
            "runs": self.runs and asdict(self.runs),
            "rounds": len(self.fit.rounds) if self.fit else 0,
        }
        tensors = {"centre": self.centre, "bias": self.statistics.bias}
        if self.fit:
            for group, part in [("ridge", self.fit.ridge), *enumerate(self.fit.rounds)]:
                tensors |= {f"{group}.{name}": tensor for name, tensor in vars(part).items()}
        return notes, tensors

    @classmethod
    def load(
        cls, notes: dict[str, Any], tensors: dict[str, Tensor], bank: BankView, constants: Constants
    ) -> Self:
        def find(group: object) -> dict[str, Tensor]:
            names = [name for name in tensors if name.startswith(f"{group}.")]
            return {name.partition(".")[2]: tensors[name] for name in names}

        rounds = [Round(**find(number)) for number in range(notes["rounds"])]
        return cls(
            notes["clock"],
            notes["label_revision"],
            tensors["centre"],
            Statistics(**notes["survey"], bias=tensors["bias"]),
            LabelledRows.find(bank, tensors["centre"]),
            Fit(Ridge(**find("ridge")), rounds, constants) if rounds else None,
            notes["runs"] and Runs(**notes["runs"]),
        )
