"""When a stream's images also go through the renormalised model, and with what statistics."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from acclimate.bank import Bank, State
from acclimate.engines.renormaliser import LARGEST_PASS, Renormaliser
from acclimate.errors import first_line

logger = logging.getLogger(__name__)

# Counts of images. A trial runs whatever the method says; a pause ends in another.
_TRIAL, _PAUSE = 64, 2048
# With fewer, the statistics are too rough for the outputs to mean anything.
_FEWEST = 8
# Then they stay as they are, so that a later run of one class cannot spoil them.
_MOST = 512


class Renormalisation:
    def __init__(self, bank: Bank, renormaliser: Renormaliser) -> None:
        self._bank, self._renormaliser = bank, renormaliser
        self._moments: Tensor | None = None
        """None during a pause."""
        self._count = 0
        """The images behind the moments."""
        self._started = -_PAUSE
        """The bank's clock when the last trial began."""

    def observe(self, rows: Tensor, crops: Sequence[Tensor], clock: int, *, wanted: bool) -> None:
        """Notes the outputs for the rows that have arrived since `clock`, unless it is paused."""
        bank = self._bank
        is_paused = self._moments is None
        is_due = wanted or clock >= self._started + _PAUSE
        if self._started < bank.changed_at or (is_paused and is_due):
            self._moments, self._count, self._started = None, 0, clock
        if not wanted and clock >= self._started + _TRIAL:
            self._moments = None
            return
        is_new = (bank.arrival[rows] >= clock).tolist()
        # By row, since a batch can hold one image twice.
        new = {row: at for at, row in enumerate(rows.tolist()) if is_new[at]}
        positions = list(new.values())
        for start in range(0, len(positions), LARGEST_PASS):
            part = positions[start : start + LARGEST_PASS]
            self._run(rows[part], torch.stack([crops[at] for at in part]))

    def count_bytes(self) -> int:
        return 0 if self._moments is None else self._moments.nbytes

    def state_dict(self) -> State:
        if self._moments is None:
            return {"count": 0, "started": self._started}, {}
        return {"count": self._count, "started": self._started}, {"moments": self._moments}

    def load_state_dict(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._count, self._started = notes["count"], notes["started"]
        self._moments = tensors.get("moments")

    def _run(self, rows: Tensor, crops: Tensor) -> None:
        counted = ~self._bank.is_near_duplicate[rows]
        count = self._count + (int(counted.sum()) if self._count < _MOST else 0)
        if not count:
            return
        # The nth image weighs n: the first ones reached the later layers badly normalised.
        weight = 1 - (self._count / count) ** 2
        try:
            logits, moments = self._renormaliser.run(crops, counted, self._moments, weight)
        except (RuntimeError, MemoryError) as error:
            logger.warning(
                "The renormalised model failed (%s): using the frozen one.", first_line(error)
            )
            return
        if moments.isfinite().all():
            self._moments, self._count = moments, count
            if count >= _FEWEST:
                self._bank.note_renormalised(rows, logits)
