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

# Counts of distinct images. A trial runs whatever the method says; a pause ends in another.
_TRIAL, _PAUSE = 64, 2048
# With fewer, the statistics are too rough for the outputs to mean anything.
_FEWEST = 8
# Then they stay as they are, so that a later run of one class cannot spoil them.
_MOST = 512


class Renormalisation:
    def __init__(self, bank: Bank, renormaliser: Renormaliser) -> None:
        self._bank, self._renormaliser = bank, renormaliser
        self._moments: Tensor | None = None
        self._count = 0
        """The images behind the moments."""
        self._started = self._last_run = 0
        """The bank's clock when the last trial began, and at the last pass."""

    def observe(
        self, rows: Tensor, crops: Sequence[Tensor], clock: int, *, wanted: bool, in_use: bool
    ) -> None:
        """Notes the outputs for a batch, unless it is paused. `clock` is from before the batch."""
        bank = self._bank
        is_fresh = bank.is_fresh_since(clock)
        if self._started < bank.changed_at or clock >= self._last_run + _PAUSE:
            self._moments, self._count, self._started, self._last_run = None, 0, clock, clock
        if not wanted and self._count >= _TRIAL:
            return
        # A repeat or a near-duplicate is no evidence, so it is run only for its answer.
        is_due = (~bank.has_renormalised(rows) if in_use else is_fresh[rows]).tolist()
        # By row, since a batch can hold one image twice.
        positions = list({row: at for at, row in enumerate(rows.tolist()) if is_due[at]}.values())
        for start in range(0, len(positions), LARGEST_PASS):
            part = positions[start : start + LARGEST_PASS]
            self._run(rows[part], torch.stack([crops[at] for at in part]), is_fresh[rows[part]])

    def infer(self, bank: Bank, rows: Tensor, crops: Sequence[Tensor]) -> None:
        """Notes the outputs in another bank, and leaves the statistics as they are."""
        if self._count < _FEWEST:
            return
        for part, images in zip(
            rows.split(LARGEST_PASS), torch.stack(list(crops)).split(LARGEST_PASS), strict=True
        ):
            if outputs := self._try_pass(images, part < 0, 0.0):
                bank.note_renormalised(part, outputs[0])

    def count_bytes(self) -> int:
        return 0 if self._moments is None else self._moments.nbytes

    def state_dict(self) -> State:
        notes = {"count": self._count, "started": self._started, "last_run": self._last_run}
        return notes, {} if self._moments is None else {"moments": self._moments}

    def load_state_dict(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._count, self._started = notes["count"], notes["started"]
        self._last_run, self._moments = notes["last_run"], tensors.get("moments")

    def _run(self, rows: Tensor, crops: Tensor, counted: Tensor) -> None:
        count = self._count + (int(counted.sum()) if self._count < _MOST else 0)
        if not count:
            return
        if outputs := self._try_pass(crops, counted, 1 - self._count / count):
            logits, self._moments = outputs
            self._count, self._last_run = count, self._bank.clock
            if count >= _FEWEST:
                self._bank.note_renormalised(rows, logits)

    def _try_pass(
        self, crops: Tensor, counted: Tensor, weight: float
    ) -> tuple[Tensor, Tensor] | None:
        try:
            logits, moments = self._renormaliser.run(crops, counted, self._moments, weight)
        except (RuntimeError, MemoryError) as error:
            logger.warning(
                "The renormalised model failed (%s): using the frozen one.", first_line(error)
            )
            return None
        return (logits, moments) if moments.isfinite().all() else None
