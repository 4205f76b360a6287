"""A stream's bounded memory: features and source outputs, no pixels."""

import torch
from torch import Tensor

from acclimate.encoder import Encoded


class Bank:
    """Rows keep their numbers until they are evicted. An image is stored once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ids: list[str] = []
        self.clock = 0
        """Counts the images that were added, repeats too."""
        self._rows: dict[str, int] = {}
        self._columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def probabilities(self) -> Tensor:
        """[rows, classes]: the source's softmax."""
        return self._columns["probabilities"][: len(self)]

    @property
    def source_features(self) -> Tensor:
        return self._columns["source_features"][: len(self)]

    @property
    def generic_features(self) -> Tensor:
        return self._columns["generic_features"][: len(self)]

    @property
    def last_seen(self) -> Tensor:
        return self._columns["last_seen"][: len(self)]

    def add(self, batch: Encoded) -> Tensor:
        """Stores at most `capacity` finite images, and returns the row of each."""
        new = {id_: at for at, id_ in enumerate(batch.ids) if id_ not in self._rows}
        kept = [self._rows[id_] for id_ in batch.ids if id_ in self._rows]
        fresh = batch.select(list(new.values()))
        values = {
            "probabilities": fresh.logits.softmax(1),
            "source_features": fresh.source_features.half(),
            "generic_features": fresh.generic_features,
            "last_seen": fresh.logits.new_zeros(len(fresh), dtype=torch.long),
        }
        written = self._claim_rows(list(new), kept)
        for name, value in values.items():
            self._grow(name, value)[written] = value
        rows = torch.tensor([self._rows[id_] for id_ in batch.ids], device=batch.logits.device)
        self.last_seen[rows] = self.clock + torch.arange(len(rows), device=rows.device)
        self.clock += len(rows)
        return rows

    def _claim_rows(self, ids: list[str], kept: list[int]) -> list[int]:
        free = list(range(len(self), min(self.capacity, len(self) + len(ids))))
        evicted = []
        if len(ids) > len(free):
            last_seen = self.last_seen.clone()
            last_seen[kept] = self.clock
            evicted = last_seen.topk(len(ids) - len(free), largest=False).indices.tolist()
        for row in evicted:
            del self._rows[self.ids[row]]
        self.ids += [""] * len(free)
        for id_, row in zip(ids, free + evicted, strict=True):
            self.ids[row], self._rows[id_] = id_, row
        return free + evicted

    def _grow(self, name: str, like: Tensor) -> Tensor:
        """Columns double as needed, so that a quiet stream stays small."""
        column = self._columns.get(name, like[:0])
        if len(column) < len(self):
            extra = min(self.capacity, 2 * len(self)) - len(column)
            column = torch.cat([column, like.new_zeros(extra, *like.shape[1:])])
        self._columns[name] = column
        return column
