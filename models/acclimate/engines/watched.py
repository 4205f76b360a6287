"""Serves a source model in int8 only for as long as a sample of real images agrees with fp32."""

import logging
import threading
from collections.abc import Callable
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from acclimate.classifiers.loading import SourceModel
from acclimate.engines import Engine, join_passes
from acclimate.engines.cache import Flag
from acclimate.engines.cores import share_workers, start_light_workers
from acclimate.engines.eager import EagerEngine
from acclimate.errors import first_line

logger = logging.getLogger(__name__)

# A mean of `measure_errors`. ResNet-50 has 0.035 on blurred photos, and MobileNetV3 0.12 or more.
MOST_ERROR = 0.045
TRIAL_IMAGES = 64
# Between trials, one image in this many is checked. One that is far off starts a trial.
_CHECK_EVERY, _SUSPECT_ERROR = 128, 3 * MOST_ERROR
_CPU = torch.device("cpu")


def measure_errors(logits: Tensor, exact: Tensor) -> Tensor:
    """For each image, the share of its probability that is on other classes than in fp32."""
    return ((logits.softmax(1) - exact.softmax(1)).abs().sum(1) / 2).nan_to_num(1)


class _PlainEngine(EagerEngine):
    """One image a pass, as in the engine that it stands in for."""

    is_concurrent = True

    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        passes = [share_workers().submit(self.run_alone, crop) for crop in crops.split(1)]
        return lambda: join_passes([each.result() for each in passes])

    @torch.no_grad()
    def run_alone(self, crop: Tensor) -> list[Tensor]:
        return self.run_pass(crop)


class WatchedEngine(Engine):
    """Checks run beside the requests, and none waits for them."""

    def __init__(self, model: SourceModel, fast: Engine, until_proven: Engine | None) -> None:
        """With `until_proven`, that serves until `fast` has passed a trial on real images."""
        self._model, self._has_passed = model, Flag(model, _CPU, "passed-int8")
        until_proven = None if self._has_passed else until_proven
        self._fast: Engine | None = fast
        self._trial: list[float] | None = [] if until_proven else None
        self._seen = self._waiting = 0
        self._lock, self._checker = threading.Lock(), start_light_workers(1, "check")
        self._use(until_proven or fast)

    @property
    def is_exact(self) -> bool:
        """Not even in fp32, which it may leave."""
        return False

    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        wait = self._current.start(crops)
        for crop in crops.split(1) if self._fast else ():
            with self._lock:
                self._seen += 1
                trial = self._trial
                is_due = trial is not None or self._seen % _CHECK_EVERY == 0
                if is_due and self._waiting + len(trial or ()) < TRIAL_IMAGES:
                    self._waiting += 1
                    self._checker.submit(self._check, crop.clone())
        return wait

    @cached_property
    def _plain(self) -> _PlainEngine:
        return _PlainEngine(self._model, _CPU, "fp32")

    def _use(self, engine: Engine) -> None:
        self._current, self.precision, self.runtime = engine, engine.precision, engine.runtime
        self.is_concurrent = engine.is_concurrent

    def _check(self, crop: Tensor) -> None:
        try:
            if fast := self._fast:
                outputs = (each.run(crop)[0] for each in (fast, self._plain))
                self._judge(
                    fast, float(measure_errors(*map(self._model.outputs.read_logits, outputs)))
                )
        except (RuntimeError, MemoryError) as error:
            logger.warning("int8 could not be checked against fp32 (%s).", first_line(error))
        finally:
            with self._lock:
                self._waiting -= 1

    def _judge(self, fast: Engine, error: float) -> None:
        if self._trial is None:
            # The suspect is left out, since it is no random sample.
            self._trial = [] if error > _SUSPECT_ERROR else None
            return
        self._trial.append(error)
        if sum(self._trial) > MOST_ERROR * TRIAL_IMAGES:
            self._use(self._plain if self._current is fast else self._current)
            logger.warning(
                "On real images, int8 moves %.0f%% of %s's probability, so it runs in %s.",
                100 * fmean(self._trial),
                self._model.name,
                self,
            )
            self._fast, self._trial = None, None
            self._has_passed.set(False)
        elif len(self._trial) >= TRIAL_IMAGES:
            if self._current is not fast:
                logger.info(
                    "%s agrees with fp32 on real images, and now runs in %s.",
                    self._model.name,
                    fast,
                )
            self._use(fast)
            self._trial = None
            self._has_passed.set(True)
