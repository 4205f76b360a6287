"""Picks a stream's predictors. docs/methods.md gives the reasons.

To normalise a stream by its own statistics undoes a shift, and is ruinous if the stream lacks
classes. The two cases can mostly be told apart: a right normalisation makes a predictor surer, and
its answers agree with the generic features; a wrong one splits a class at random.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from acclimate.bank.geometry import measure_margin
from acclimate.bank.probe import Probe
from acclimate.bank.views import BankView
from acclimate.gates import find_log_odds
from acclimate.methods.consensus import measures
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.ensemble import Ensemble

_WINDOW = 256
# The gates were fitted on 32 images and more, of which a few can be near-duplicates.
_FEWEST_ROWS = 30


@dataclass(frozen=True)
class Candidate:
    ensemble: Ensemble
    rows: Tensor
    statistics: dict[str, float]
    """What its gate reads."""


def choose_ensemble(bank: BankView, constants: Constants) -> Ensemble:
    rows, probe = _list_window(bank), bank.probe
    if len(rows) < _FEWEST_ROWS:
        return Ensemble.start(bank)
    candidates = list_candidates(bank, constants)
    wins = {name: _count_wins(bank, each) for name, each in candidates.items()}
    log_odds = {
        name: find_log_odds(constants.gates[name], each.statistics)
        + constants.label_weight * wins[name]
        for name, each in candidates.items()
    }
    passed = {name for name, value in log_odds.items() if value > 0}
    if "renormalised" in candidates:
        doubt = constants.patience / math.sqrt(bank.clock - bank.changed_at)
        is_wanted = log_odds["renormalised"] > -doubt
    else:
        is_untried = int(bank.has_renormalised(rows).sum()) < _FEWEST_ROWS
        is_wanted = is_untried and _is_often_wrong(bank, rows, constants)
    is_shifted = not probe or _is_shifted(bank, probe, rows, constants)
    ensemble = Ensemble.start(bank)
    if "centred" in passed:
        ensemble = candidates["centred"].ensemble
    elif "probe" in passed:
        ensemble = candidates["probe"].ensemble
    elif "probe" in candidates and not is_shifted:
        # In its own domain, the model keeps its full say.
        joined = replace(candidates["probe"].ensemble, scale=1.0)
        logits = joined.predict(bank, rows)
        if probe and measures.measure_evenness(logits[:, probe.classes]) > constants.even_mix:
            ensemble = joined
    # The evidence that all classes are there serves both kinds of normalisation.
    is_implied = ensemble.is_balanced and wins.get("renormalised", -math.inf) >= wins["centred"]
    if "renormalised" in passed or is_implied:
        ensemble, is_wanted = candidates["renormalised"].ensemble, True
    return replace(ensemble, wants_renormalised=is_wanted and is_shifted)


def list_candidates(bank: BankView, constants: Constants) -> dict[str, Candidate]:
    """By the name of their gate. The bank has at least a few rows."""
    rows, probe = _list_window(bank), bank.probe
    found: dict[str, Candidate] = {}
    is_shifted = not probe or _is_shifted(bank, probe, rows, constants)
    if probe and len(known := _keep_known(bank, probe, rows)) >= _FEWEST_ROWS:
        found |= _propose_probes(bank, probe, known, constants, is_shifted=is_shifted)
    has_outputs = bank.has_renormalised(rows)
    if is_shifted and has_outputs.sum() >= _FEWEST_ROWS:
        found |= _propose_renormalised(bank, probe, rows[has_outputs], constants)
    return found


def _propose_renormalised(
    bank: BankView, probe: Probe | None, rows: Tensor, constants: Constants
) -> dict[str, Candidate]:
    frozen, logits = bank.logits[rows], bank.renormalised_logits[rows]
    if measures.measure_change(logits, frozen) < constants.least_change:
        return {}
    offset = None
    if probe and len(known := _keep_known(bank, probe, rows, logits)) >= _FEWEST_ROWS:
        offset = probe.predict(bank.generic_features[known]).mean(0)
    ensemble = replace(
        Ensemble.start(bank),
        is_renormalised=True,
        scale=min(1.0, constants.largest_margin / measure_margin(logits)),
        has_probe=offset is not None,
        is_balanced=True,
        offset=offset,
    )
    statistics = {
        "margin_gain": math.log(measure_margin(logits) / measure_margin(frozen)),
        "spread_gain": math.log(measures.measure_spread(logits) / measures.measure_spread(frozen)),
        "evenness": measures.measure_evenness(logits),
        "agreement": measures.measure_agreement(logits, bank.generic_features[rows]),
    }
    return {"renormalised": Candidate(ensemble, rows, statistics)}


def _propose_probes(
    bank: BankView, probe: Probe, rows: Tensor, constants: Constants, *, is_shifted: bool
) -> dict[str, Candidate]:
    """The frozen model with the probe: as they are, and with the stream's mean taken from both."""
    features, frozen = bank.generic_features[rows], bank.logits[rows][:, probe.classes]
    probed = probe.predict(features)
    centred, centred_probe = frozen - frozen.mean(0), probed - probed.mean(0)
    margin_gain = math.log(measure_margin(centred_probe) / measure_margin(probed))
    plain = replace(
        Ensemble.start(bank),
        scale=min(1.0, constants.largest_margin / measure_margin(frozen)),
        has_probe=True,
    )
    found = {"probe": Candidate(plain, rows, {"margin_gain": margin_gain})}
    if not is_shifted:
        return found
    scale = min(1.0, constants.largest_margin / measure_margin(centred))
    ensemble = replace(
        plain,
        scale=scale,
        is_balanced=len(probe.classes) == bank.logits.shape[1],
        offset=(scale * frozen + probed).mean(0),
    )
    own_margin = probe.source_margin or constants.usual_margin
    statistics = {
        "margin_gain": margin_gain,
        "margin_left": math.log(measure_margin(centred) / own_margin),
        "mix_distance": math.log(probe.measure_shift(features)[0] + 1e-3),
        "separation": measures.measure_separation(centred_probe),
        "agreement": measures.measure_agreement(centred, features),
        "change": measures.measure_change(scale * centred + centred_probe, frozen),
    }
    return found | {"centred": Candidate(ensemble, rows, statistics)}


def _list_window(bank: BankView) -> Tensor:
    rows = bank.newest(_WINDOW)
    return rows[bank.arrival[rows] >= bank.changed_at]


def _keep_known(bank: BankView, probe: Probe, rows: Tensor, logits: Tensor | None = None) -> Tensor:
    """The rows that are answered with a class of the reference."""
    answers = (bank.logits[rows] if logits is None else logits).argmax(1)
    return rows[(answers[:, None] == probe.classes).any(1)]


def _is_shifted(bank: BankView, probe: Probe, rows: Tensor, constants: Constants) -> bool:
    return probe.measure_shift(bank.generic_features[rows])[1] > constants.least_shift


def _count_wins(bank: BankView, candidate: Candidate) -> int:
    """The labels that it gets right, less those that the frozen model does."""
    rows = (bank.is_labelled & (bank.arrival >= bank.changed_at)).nonzero().flatten()
    if not len(rows):
        return 0
    truth, logits = bank.label[rows], candidate.ensemble.predict(bank, rows)
    return int((logits.argmax(1) == truth).sum() - (bank.logits[rows].argmax(1) == truth).sum())


def _is_often_wrong(bank: BankView, rows: Tensor, constants: Constants) -> bool:
    rows = rows[bank.is_labelled[rows]]
    errors = int((bank.logits[rows].argmax(1) != bank.label[rows]).sum())
    return errors > max(1, constants.worrying_errors * len(rows))
