"""The default method: the source names the classes, and the generic features group the images.

docs/methods.md explains each step. The whole bank is fitted only now and then; rows that came
since join the last fit, so an image costs the same however long the stream is.
"""

from typing import Any

import torch
from torch import Tensor

from acclimate.bank import Bank
from acclimate.geometry import affinity, find_centre
from acclimate.methods import Method
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.findings import Findings
from acclimate.methods.consensus.pins import Pins
from acclimate.methods.consensus.runs import CONTEXT_ROWS, Runs
from acclimate.methods.consensus.self_training import Beliefs, Fit
from acclimate.methods.consensus.survey import Survey, survey_rows
from acclimate.retention import limit_recent
from acclimate.search import Search


class Consensus(Method):
    constants = Constants()

    def __init__(self, bank: Bank, search: Search) -> None:
        super().__init__(bank, search)
        self._findings: Findings | None = None
        self._evidence = torch.empty(0)
        """[rows, classes]. An old row keeps the correction that suited its own time."""

    def label(self, rows: Tensor) -> Tensor:
        found, logits = self._current_findings(), self.bank.logits[rows]
        survey, pins = found.survey, found.pins
        # Where no cluster speaks for a row, removing the bias is all there is to gain.
        alone = logits - survey.bias
        if found.fit:
            scores, membership = self._score(rows, found, found.fit)
            needed = self.constants.tail_membership * survey.tail
            support = survey.support * (1 + 4 * (membership[:, None] - needed)).clamp(0, 1)
            share = survey.trust * support
            logits = alone.lerp(logits, support).lerp(scores, share)
            logits *= 1 - share + share**3 * _calibrate(found, classes=logits.shape[1])
        else:
            logits, share = alone, torch.zeros_like(alone[:, :1])
        if not pins:
            return logits.softmax(1)
        # In a bank of a few rows, it is not yet known what counts as near.
        settled = len(self.bank) / (len(self.bank) + 32)
        logits += self.constants.lone_hint_weight * settled * (1 - share) * pins.hint(rows)
        return pins.override(rows, logits.softmax(1))

    def explain(self, rows: Tensor) -> Tensor:
        found, features = self._current_findings(), self.bank.generic_features
        say = features.new_zeros(len(rows), len(features))
        if found.fit:
            inputs = found.fit.ridge.embed(features)
            influence = found.fit.ridge.influence(inputs[rows], inputs).clamp_min(0)
            say = (found.survey.fit_share * influence * ~self.bank.is_echo).scatter(
                1, rows[:, None], 0
            )
        if found.pins:
            say[:, found.pins.rows] += found.pins.reach(rows)
        return say

    def save(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not self._findings:
            return {}, {}
        notes, tensors = self._findings.save()
        return notes, tensors | {"evidence": self._evidence}

    def load(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._findings = Findings.load(notes, tensors, self.bank, self.constants)
        self._evidence = tensors["evidence"]

    def _current_findings(self) -> Findings:
        found, bank = self._findings, self.bank
        if found and found.label_revision == bank.label_revision:
            waiting = int(bank.is_fresh_since(found.clock).sum())
            if waiting < min(self.constants.refit_every, int((~bank.is_echo).sum()) / 8):
                return found
        self._findings = self._refit()
        return self._findings

    def _refit(self) -> Findings:
        bank, constants = self.bank, self.constants
        rows = bank.newest(bank.capacity)
        window = rows[-min(constants.window, limit_recent(bank.capacity)) :]
        survey = survey_rows(bank, window, self.search, constants)
        self._update_evidence(survey, rows, len(window))
        features = bank.generic_features[rows]
        centre = find_centre(features)
        pins = Pins.find(bank, centre)
        if not survey.fit_share:
            return Findings(bank.clock, bank.label_revision, centre, survey, pins)
        beliefs = Beliefs(features, self._evidence[rows], pins.hint(rows) if pins else 0.0)
        fit, scores = Fit.train(beliefs, len(window), survey.balance, constants)
        runs = Runs.find(scores[-len(window) :].argmax(1))
        return Findings(bank.clock, bank.label_revision, centre, survey, pins, fit, runs)

    def _update_evidence(self, survey: Survey, rows: Tensor, window: int) -> None:
        """A row's evidence is settled once the row is in the middle of the window."""
        bank, last = self.bank, self._findings
        self._evidence = bank.grow(self._evidence if last else bank.logits[:0])
        unsettled = bank.arrival >= (last.clock if last else 0)
        unsettled[rows if len(rows) == window else rows[-window // 2 :]] = True
        self._evidence[: len(bank)][unsettled] = survey.weigh(bank.logits[unsettled])

    def _score(self, rows: Tensor, found: Findings, fit: Fit) -> tuple[Tensor, Tensor]:
        """Scores `rows` together with the rows that the fit lacks, and those just before them."""
        bank, constants, survey = self.bank, self.constants, found.survey
        is_new = bank.is_fresh_since(found.clock)
        needed = is_new.clone()
        needed[rows] = True
        if found.runs:
            needed[bank.newest(len(rows) + CONTEXT_ROWS)] = True
        group = needed.nonzero().flatten()
        group = group[bank.arrival[group].argsort()]

        logits, features = bank.logits[group], bank.generic_features[group]
        hints = found.pins.hint(group) if found.pins else 0.0
        scores, membership = fit.score(
            Beliefs(features, survey.weigh(logits), hints), is_new[group]
        )
        # Only a source that is sure of an image, on a stream where it often is, has a say here.
        scores += constants.source_weight * survey.margin * logits.softmax(1).square()
        if found.runs:
            affinities = affinity(features, features, found.centre)
            scores += constants.run_weight * found.runs.lean(
                scores, affinities, bank.is_echo[group]
            )
        asked = torch.searchsorted(bank.arrival[group], bank.arrival[rows])
        return scores[asked], membership[asked]


def _calibrate(found: Findings, classes: int) -> float:
    """The inverse temperature at which a confidence is about as often right as it claims."""
    survey = found.survey
    # Scores spread out with the source's margin, with the number of classes, and with runs.
    sharpness = 1.95 * survey.margin**-0.22 * classes**-0.054
    if found.runs:
        sharpness /= 1 + 1.2 * (found.runs.repeats - found.runs.chance)
    return float(sharpness)
