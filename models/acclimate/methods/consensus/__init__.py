"""The default method: the source names the classes, and the generic features group the images.

docs/methods.md explains each step. The whole bank is fitted only now and then; rows that came
since join the last fit, so an image costs the same however long the stream is.
"""

from typing import Any

import torch
from torch import Tensor

from acclimate.bank import Bank
from acclimate.bank.geometry import affinity, find_centre
from acclimate.bank.retention import limit_recent
from acclimate.bank.search import Search
from acclimate.methods import Method
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.feedback import LabelledRows
from acclimate.methods.consensus.runs import CONTEXT_ROWS, Runs
from acclimate.methods.consensus.self_training import Beliefs, Fit
from acclimate.methods.consensus.state import State
from acclimate.methods.consensus.statistics import Statistics, measure_window


class Consensus(Method):
    constants = Constants()

    def __init__(self, bank: Bank, search: Search) -> None:
        super().__init__(bank, search)
        self._state: State | None = None
        self._evidence = torch.empty(0)
        """[rows, classes]. An old row keeps the correction that suited its own time."""

    def predict(self, rows: Tensor) -> Tensor:
        state, logits = self._current_state(), self.bank.logits[rows]
        statistics, labelled = state.statistics, state.labelled
        # Where no cluster speaks for a row, removing the bias is all there is to gain.
        alone = logits - statistics.bias
        if state.fit:
            scores, membership = self._score(rows, state, state.fit)
            needed = self.constants.tail_membership * statistics.tail
            support = statistics.support * (1 + 4 * (membership[:, None] - needed)).clamp(0, 1)
            share = statistics.trust * support
            logits = alone.lerp(logits, support).lerp(scores, share)
            logits *= 1 - share + share**3 * _calibrate(state, classes=logits.shape[1])
        else:
            logits, share = alone, torch.zeros_like(alone[:, :1])
        if not labelled:
            return logits.softmax(1)
        # In a bank of a few rows, it is not yet known what counts as near.
        settled = len(self.bank) / (len(self.bank) + 32)
        logits += self.constants.lone_hint_weight * settled * (1 - share) * labelled.hint(rows)
        return labelled.override(rows, logits.softmax(1))

    def explain(self, rows: Tensor) -> Tensor:
        state, features = self._current_state(), self.bank.generic_features
        say = features.new_zeros(len(rows), len(features))
        if state.fit:
            inputs = state.fit.ridge.embed(features)
            influence = state.fit.ridge.influence(inputs[rows], inputs).clamp_min(0)
            say = (state.statistics.fit_share * influence * ~self.bank.is_near_duplicate).scatter(
                1, rows[:, None], 0
            )
        if state.labelled:
            say[:, state.labelled.rows] += state.labelled.reach(rows)
        return say

    def save(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not self._state:
            return {}, {}
        notes, tensors = self._state.save()
        return notes, tensors | {"evidence": self._evidence}

    def load(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._state = State.load(notes, tensors, self.bank, self.constants)
        self._evidence = tensors["evidence"]

    def _current_state(self) -> State:
        state, bank = self._state, self.bank
        if state and state.label_revision == bank.label_revision:
            waiting = int(bank.is_fresh_since(state.clock).sum())
            if waiting < min(self.constants.refit_every, int((~bank.is_near_duplicate).sum()) / 8):
                return state
        self._state = self._refit()
        return self._state

    def _refit(self) -> State:
        bank, constants = self.bank, self.constants
        rows = bank.newest(bank.capacity)
        window = rows[-min(constants.window, limit_recent(bank.capacity)) :]
        statistics = measure_window(bank, window, self.search, constants)
        self._update_evidence(statistics, rows, len(window))
        features = bank.generic_features[rows]
        centre = find_centre(features)
        labelled = LabelledRows.find(bank, centre)
        if not statistics.fit_share:
            return State(bank.clock, bank.label_revision, centre, statistics, labelled)
        beliefs = Beliefs(features, self._evidence[rows], labelled.hint(rows) if labelled else 0.0)
        fit, scores = Fit.train(beliefs, len(window), statistics.balance, constants)
        runs = Runs.find(scores[-len(window) :].argmax(1))
        return State(bank.clock, bank.label_revision, centre, statistics, labelled, fit, runs)

    def _update_evidence(self, statistics: Statistics, rows: Tensor, window: int) -> None:
        """A row's evidence is settled once the row is in the middle of the window."""
        bank, last = self.bank, self._state
        self._evidence = bank.grow(self._evidence if last else bank.logits[:0])
        unsettled = bank.arrival >= (last.clock if last else 0)
        unsettled[rows if len(rows) == window else rows[-window // 2 :]] = True
        self._evidence[: len(bank)][unsettled] = statistics.weigh(bank.logits[unsettled])

    def _score(self, rows: Tensor, state: State, fit: Fit) -> tuple[Tensor, Tensor]:
        """Scores `rows` together with the rows that the fit lacks, and those just before them."""
        bank, constants, statistics = self.bank, self.constants, state.statistics
        is_new = bank.is_fresh_since(state.clock)
        needed = is_new.clone()
        needed[rows] = True
        if state.runs:
            needed[bank.newest(len(rows) + CONTEXT_ROWS)] = True
        group = needed.nonzero().flatten()
        group = group[bank.arrival[group].argsort()]

        logits, features = bank.logits[group], bank.generic_features[group]
        hints = state.labelled.hint(group) if state.labelled else 0.0
        scores, membership = fit.score(
            Beliefs(features, statistics.weigh(logits), hints), is_new[group]
        )
        # Only a source that is sure of an image, on a stream where it often is, has a say here.
        scores += constants.source_weight * statistics.margin * logits.softmax(1).square()
        if state.runs:
            affinities = affinity(features, features, state.centre)
            scores += constants.run_weight * state.runs.lean(
                scores, affinities, bank.is_near_duplicate[group]
            )
        asked = torch.searchsorted(bank.arrival[group], bank.arrival[rows])
        return scores[asked], membership[asked]


def _calibrate(state: State, classes: int) -> float:
    """The inverse temperature at which a confidence is about as often right as it claims."""
    statistics = state.statistics
    # Scores spread out with the source's margin, with the number of classes, and with runs.
    sharpness = 1.95 * statistics.margin**-0.22 * classes**-0.054
    if state.runs:
        sharpness /= 1 + 1.2 * (state.runs.repeats - state.runs.chance)
    return float(sharpness)
