"""The method's constants. docs/methods.md says what they were fitted on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Constants:
    window: int = 768
    """The newest rows, which stand for the stream as it is now."""
    refit_every: int = 64

    trust_offset: float = -0.6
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

    hint_weight: float = 0.35
    """Of nearby labels, in the beliefs that a fit starts from, for each nat of log C."""
    lone_hint_weight: float = 3.0
    """Of nearby labels, on an answer, as far as it does not come from a fit."""
