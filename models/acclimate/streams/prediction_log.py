"""Appends a line of JSON for each prediction, so that a past answer can be looked up."""

import json
import logging
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from acclimate.errors import SettingError
from acclimate.options import PathLike
from acclimate.types import ClassScore, Prediction, StreamKey

logger = logging.getLogger(__name__)


class PredictionLog:
    def __init__(self, path: PathLike) -> None:
        self._path, self._is_failing = Path(path).expanduser().absolute(), False
        try:
            self._append("")
        except OSError as error:
            raise SettingError(
                f"Cannot write the prediction log {path}: {error.strerror}."
            ) from error

    def write(self, key: StreamKey, predictions: Sequence[Prediction], fingerprint: str) -> None:
        """A full disk must not stop predictions."""
        shared = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "stream": key.name}
        shared |= {"key": key.owner} if key.owner else {}
        lines = (
            shared
            | {"name": each.name, "id": each.id, "label": each.label, "shadow": each.shadow}
            | {"source": _describe(each.source), "adapted": _describe(each.adapted)}
            | {"unfamiliar": each.unfamiliar, "fingerprint": fingerprint}
            for each in predictions
        )
        try:
            self._append("".join(f"{json.dumps(line)}\n" for line in lines))
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.error(
                    "Predictions are not being logged to %s: %s.", self._path, error.strerror
                )
            self._is_failing = True

    def _append(self, text: str) -> None:
        # Opened each time, so that it can be rotated; in one write, so that servers can share it.
        with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
            # A line that a full disk cut short must not spoil the next.
            file.write(("\n" * self._is_failing + text).encode())


def _describe(score: ClassScore) -> dict[str, object]:
    return {"label": score.label, "class_index": score.class_index, "confidence": score.confidence}
