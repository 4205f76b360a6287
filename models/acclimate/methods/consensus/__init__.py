"""The default method: the source names the classes, and the generic features group the images.

docs/methods.md explains each step. The whole bank is fitted only now and then; rows that came
since join the last fit, so an image costs the same however long the stream is.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acclimate.bank import State
from acclimate.bank.geometry import affinity, find_centre
from acclimate.bank.retention import limit_recent
from acclimate.bank.search import Search
from acclimate.bank.views import BankView
from acclimate.methods import Method
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.ensemble import Ensemble
from acclimate.methods.consensus.feedback import LabelledRows
from acclimate.methods.consensus.refit import Refit
from acclimate.methods.consensus.runs import CONTEXT_ROWS, Runs
from acclimate.methods.consensus.selection import choose_ensemble
from acclimate.methods.consensus.self_training import Beliefs, Fit
from acclimate.methods.consensus.statistics import Statistics, measure_window

_FEWEST_AFTER_A_CHANGE = 16
# A refit waits until after a batch of fewer images, where it would be most of the latency.
_SMALL_BATCH, _SMALL_BANK = 16, 256


class Consensus(Method):
    constants = Constants()
    sharpens = reads_renormalised = True

    def __init__(self, bank: BankView, search: Search) -> None:
        super().__init__(bank, search)
        self._refit: Refit | None = None
        self._is_behind = False
        self._evidence = torch.empty(0)
        """[rows, classes]. An old row keeps the correction that suited its own time."""

    def predict(self, rows: Tensor) -> Tensor:
        can_wait = len(rows) < _SMALL_BATCH and len(self.bank) > _SMALL_BANK
        refit = self._refit_if_due(slack=_SMALL_BATCH * can_wait)
        statistics, labelled = refit.statistics, refit.labelled
        logits = self._ask(rows, refit.ensemble, labelled)
        # Where no cluster speaks for a row, removing the bias is all there is to gain.
        alone = logits - statistics.bias
        if refit.fit:
            scores, membership = self._score(rows, refit, refit.fit)
            needed = self.constants.tail_membership * statistics.tail
            support = statistics.support * (1 + 4 * (membership[:, None] - needed)).clamp(0, 1)
            share = statistics.trust * support
            logits = alone.lerp(logits, support).lerp(scores, share)
            logits *= 1 - share + share**3 * _calibrate(refit, classes=logits.shape[1])
        else:
            logits = alone
        return labelled.override(rows, logits.softmax(1)) if labelled else logits.softmax(1)

    def explain(self, rows: Tensor) -> Tensor:
        refit, features = self._refit or self._refit_if_due(), self.bank.generic_features
        say = features.new_zeros(len(rows), len(features))
        if refit.fit:
            inputs = refit.fit.ridge.embed(features)
            influence = refit.fit.ridge.influence(inputs[rows], inputs).clamp_min(0)
            say = (refit.statistics.fit_share * influence * ~self.bank.is_near_duplicate).scatter(
                1, rows[:, None], 0
            )
        if refit.labelled:
            say[:, refit.labelled.rows] += refit.labelled.reach(rows)
        return say

    @property
    def wants_renormalised(self) -> bool:
        return not self._refit or self._refit.ensemble.wants_renormalised

    @property
    def trust(self) -> float:
        return self._refit.statistics.fit_share if self._refit else 0.0

    @property
    def can_be_imitated(self) -> bool:
        return bool(self._refit and not self._refit.runs)

    @property
    def is_behind(self) -> bool:
        return self._is_behind

    def catch_up(self) -> None:
        if self._is_behind:
            self._refit_if_due()

    def list_predictors(self) -> list[str]:
        ensemble = self._refit.ensemble if self._refit else Ensemble()
        used = {
            "source": not ensemble.is_renormalised,
            "renormalised": ensemble.is_renormalised,
            "reference": ensemble.has_probe,
            "feedback": self.bank.label_count,
        }
        return [name for name, is_used in used.items() if is_used]

    def count_bytes(self) -> int:
        # Each point of the labels' regression has features, an answer and residual weights.
        bank = self.bank
        points = min(len(bank), round((1 + self.constants.presumed_right) * bank.label_count))
        each = 2 * self._evidence[:1].nbytes + bank.generic_features[:1].nbytes if points else 0
        return super().count_bytes() + points * each

    def save(self) -> State:
        if not self._refit:
            return {}, {}
        notes, tensors = self._refit.save()
        return notes, tensors | {"evidence": self._evidence}

    def load(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._refit = Refit.load(notes, tensors, self.bank, self.constants)
        self._evidence = tensors["evidence"]

    def _refit_if_due(self, slack: int = 0) -> Refit:
        refit, bank = self._refit, self.bank
        if refit and refit.ensemble.suits(bank) and refit.label_revision == bank.label_revision:
            waiting = int(bank.is_fresh_since(refit.clock).sum())
            # More often while the bank is small, or the stream has just changed.
            young = int(bank.is_fresh_since(bank.changed_at).sum()) / 8
            least = _FEWEST_AFTER_A_CHANGE if bank.changed_at else 0
            due = min(self.constants.refit_every, max(least, young))
            if waiting < due + slack:
                self._is_behind = waiting >= due
                return refit
        self._refit, self._is_behind = self._fit_bank(), False
        return self._refit

    def _ask(self, rows: Tensor, ensemble: Ensemble, labelled: LabelledRows | None) -> Tensor:
        """The logits of all the predictors together."""
        logits = ensemble.predict(self.bank, rows)
        return labelled.correct(rows, logits) if labelled else logits

    def _fit_bank(self) -> Refit:
        bank, constants = self.bank, self.constants
        rows, ensemble = bank.newest(bank.capacity), choose_ensemble(bank, constants)
        features = bank.generic_features[rows]
        centre = find_centre(features)
        labelled = LabelledRows.find(bank, centre, ensemble, constants, bank.clock)
        logits = self._ask(torch.arange(len(bank), device=rows.device), ensemble, labelled)
        window = rows[-min(constants.window, limit_recent(bank.capacity)) :]
        if ensemble.is_balanced:
            window = window[bank.arrival[window] >= ensemble.since]
        if ensemble.is_renormalised:
            window = window[bank.has_renormalised(window)]
        statistics = measure_window(
            bank, window, logits[window], self.search, constants, is_balanced=ensemble.is_balanced
        )
        self._update_evidence(statistics, logits, rows, len(window))
        refit = Refit(bank.clock, bank.label_revision, centre, ensemble, statistics, labelled)
        if not statistics.fit_share:
            return refit
        beliefs = Beliefs(features, self._evidence[rows])
        fit, scores = Fit.train(beliefs, len(window), statistics.balance, constants)
        return replace(refit, fit=fit, runs=Runs.find(scores[-len(window) :].argmax(1)))

    def _update_evidence(
        self, statistics: Statistics, logits: Tensor, rows: Tensor, window: int
    ) -> None:
        """A row's evidence is settled once the row is in the middle of a full window."""
        bank, last = self.bank, self._refit
        # A copy, since a snapshot may share the old tensor.
        self._evidence = bank.grow(self._evidence.clone() if last else bank.logits[:0])
        unsettled = bank.arrival >= (last.clock if last else 0)
        is_full = window == min(self.constants.window, limit_recent(bank.capacity)) < len(rows)
        unsettled[rows[-window // 2 if is_full else -window :]] = True
        self._evidence[: len(bank)][unsettled] = statistics.weigh(logits[unsettled])

    def _score(self, rows: Tensor, refit: Refit, fit: Fit) -> tuple[Tensor, Tensor]:
        """Scores `rows` together with the rows that the fit lacks, and those just before them."""
        bank, constants, statistics = self.bank, self.constants, refit.statistics
        is_new = bank.is_fresh_since(refit.clock)
        needed = is_new.clone()
        needed[rows] = True
        if runs := self.is_in_sequence and refit.runs:
            needed[bank.newest(len(rows) + CONTEXT_ROWS)] = True
        group = needed.nonzero().flatten()
        group = group[bank.arrival[group].argsort()]

        logits = self._ask(group, refit.ensemble, refit.labelled)
        features = bank.generic_features[group]
        scores, membership = fit.score(Beliefs(features, statistics.weigh(logits)), is_new[group])
        # Only a source that is sure of an image, on a stream where it often is, has a say here.
        scores += constants.source_weight * statistics.margin * logits.softmax(1).square()
        if runs:
            affinities = affinity(features, features, refit.centre)
            scores += constants.run_weight * runs.lean(
                scores, affinities, bank.is_near_duplicate[group]
            )
        asked = torch.searchsorted(bank.arrival[group], bank.arrival[rows])
        return scores[asked], membership[asked]


def _calibrate(refit: Refit, classes: int) -> float:
    """The inverse temperature at which a confidence is about as often right as it claims."""
    statistics = refit.statistics
    # Scores spread out with the source's margin, with the number of classes, and with runs.
    sharpness = 1.95 * statistics.margin**-0.22 * classes**-0.054
    if refit.runs:
        sharpness /= 1 + 1.2 * (refit.runs.repeats - refit.runs.chance)
    return float(sharpness)
