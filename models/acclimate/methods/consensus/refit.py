"""The result of one refit on the whole bank, and its stored form."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import Tensor

from acclimate.bank import State
from acclimate.bank.views import BankView
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.ensemble import Ensemble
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
    ensemble: Ensemble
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
            "ensemble": {n: value for n, value in vars(self.ensemble).items() if n != "offset"},
            "runs": self.runs and asdict(self.runs),
            "rounds": len(self.fit.rounds) if self.fit else 0,
        }
        tensors = {"centre": self.centre, "bias": self.statistics.bias}
        if self.ensemble.offset is not None:
            tensors["offset"] = self.ensemble.offset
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
        ensemble = Ensemble(**notes.get("ensemble", {}), offset=tensors.get("offset"))
        return cls(
            notes["clock"],
            notes["label_revision"],
            tensors["centre"],
            ensemble,
            Statistics(**notes["survey"], bias=tensors["bias"]),
            LabelledRows.find(bank, tensors["centre"], ensemble, constants, notes["clock"]),
            Fit(Ridge(**find("ridge")), rounds, constants) if rounds else None,
            notes["runs"] and Runs(**notes["runs"]),
        )
