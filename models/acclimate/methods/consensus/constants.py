"""The method's constants. docs/methods.md says what they were fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from acclimate.bank.probe import LEAST_SHIFT
from acclimate.gates import Gate, load_gates

GATES = load_gates("acclimate.methods.consensus")


@dataclass(frozen=True, kw_only=True)
class Constants:
    window: int = 768
    """The newest rows, which stand for the stream as it is now."""
    refit_every: int = 64

    gates: Mapping[str, Gate] = field(default_factory=lambda: GATES)
    label_weight: float = 2.0
    """On a gate's log-odds, of each label that sides with its predictor or against it."""
    least_shift: float = LEAST_SHIFT
    least_change: float = 0.06
    """The share of answers that the renormalised model must change to be worth its cost."""
    patience: float = 24.0
    """It keeps running while its log-odds are above minus this over the root of the images seen."""
    worrying_errors: float = 0.25
    """It is tried again when the frozen model gets more than this share of the labels wrong."""
    even_mix: float = 0.9
    """The evenness of the answers above which an unshifted stream gets the probe."""
    largest_margin: float = 3.0
    """In an ensemble, the model's logits are scaled down to this."""
    usual_margin: float = 8.0
    """A source's on its reference, where that has no scores. `fit_gates` prints the benchmarks'."""

    least_trust: float = 0.3
    """Less counts as none, since it would change answers almost at random."""
    label_trust: float = 0.5
    """On the log-odds of trust and balance, of each further class among the labels."""
    tail_range: tuple[float, float] = (0.28, 0.58)
    """The share of sure rows with no neighbour of their class, over which a tail is assumed."""
    support_range: tuple[float, float] = (0.05, 0.11)
    """The share of neighbours with a row's class, over which the fit comes into use."""
    tail_membership: float = 0.7
    """The fitted probability that a row needs to join a cluster, in a long-tailed stream."""
    bias_removal: float = 1.0
    evidence_scale: float = 0.34

    rounds: int = 4
    ridge: float = 6.0
    sharpness: float = 20.0
    balance: float = 2.3
    rare_share: float = 0.03
    """Balancing treats a class that is rarer than this as if it were this rare."""
    floor: float = 0.015
    """A fitted probability under this is noise."""

    fit_weight: float = 1.8
    evidence_weight: float = 0.3
    source_weight: float = 0.4
    run_weight: float = 6.0

    feature_kernel: float = 1.0
    """In the regression on the labels' residuals, the weight of similar generic features."""
    answer_kernel: float = 0.5
    """And that of similar answers."""
    residual_floor: float = 3e-4
    """Added to a probability before it is corrected, so that labels do not lift a long tail."""
    correction_range: tuple[float, float] = (0.7, 0.9)
    """The share of labels that contradict their answer, over which they are no fair sample."""
    presumed_right: float = 2.0
    """Then, for each label, this many rows with none are taken to have been answered rightly."""
