"""What a stream had learned at one moment. It answers images, and they leave no trace in it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from acclimate.bank import Bank, State
from acclimate.bank.reference import Reference

_BANK, _METHOD = "frozen/bank", "frozen/method"


@dataclass
class Snapshot:
    bank: Bank
    method: State
    """What the method in use had saved."""

    def detach(self) -> Self:
        """A copy that stays as it is while the stream's own bank moves on."""
        return self.load(copy.deepcopy(self.state_dict()), self.bank.reference)

    def without(self, id_: str) -> Self:
        if id_ not in self.bank:
            return self
        (bank := copy.copy(self.bank)).remove(id_)
        return type(self)(bank, ({}, {}))

    def count_bytes(self) -> int:
        return self.bank.count_bytes() + sum(each.nbytes for each in self.method[1].values())

    def state_dict(self) -> dict[str, State]:
        return {_BANK: self.bank.state_dict(), _METHOD: self.method}

    @staticmethod
    def is_in(parts: Mapping[str, State]) -> bool:
        return _BANK in parts

    @classmethod
    def load(cls, parts: Mapping[str, State], reference: Reference | None) -> Self:
        bank = Bank(1, reference)
        bank.load_state_dict(*parts[_BANK])
        return cls(bank, parts.get(_METHOD, ({}, {})))
