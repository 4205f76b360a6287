"""`consensus` with one part switched off, registered as methods for the benchmark alone."""

from acclimate.methods.consensus import Consensus
from acclimate.methods.consensus.constants import GATES, Constants
from acclimate.options import METHODS
from benchmarks.variants import register_variant

OPEN, SHUT = {"intercept": 100.0}, {"intercept": -100.0}
ABLATIONS = {
    "always trusting": Constants(gates={**GATES, "trust": OPEN, "balance": OPEN}),
    "always fitting": Constants(support_range=(-1.0, 0.0), tail_membership=0.0),
    "no bias removal": Constants(bias_removal=0.0),
    "no balancing": Constants(balance=0.0),
    "one round": Constants(rounds=1),
    "fit alone": Constants(evidence_weight=0.0, source_weight=0.0),
    "no runs": Constants(run_weight=0.0),
}

for _name, _constants in ABLATIONS.items():
    register_variant(METHODS, _name, Consensus, constants=_constants)
