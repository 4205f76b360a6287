"""An interval for a mean that stays valid however often it is looked at.

It is the betting confidence sequence of Waudby-Smith and Ramdas (2024), with a mixture of constant
bets. A gambler bets on each draw that the mean is above some value. If it is not, Ville's
inequality says that their wealth will seldom ever grow large.
"""

import math

import torch
from torch import Tensor

# On each side.
_RISK = 0.025
_BETS = torch.linspace(0.02, 0.98, 25, dtype=torch.float64)
# Large bets weigh more, since they settle a clear gain with few labels.
_LOG_WEIGHTS = (_BETS / _BETS.sum()).log()
_MEANS = torch.linspace(-1, 1, 1001, dtype=torch.float64)
_LOG_PRICES = (_BETS * _MEANS[:, None]).log1p()


def bound_mean(draws: Tensor) -> tuple[float, float]:
    """The 95% interval, from draws between -1 and 1. If their mean moves, it is for the average."""
    draws = draws.cpu().double()
    return _bound_below(draws), -_bound_below(-draws)


def _bound_below(draws: Tensor) -> float:
    payouts = (_BETS * draws[:, None]).log1p().sum(0)
    wealth = (_LOG_WEIGHTS + payouts - len(draws) * _LOG_PRICES).logsumexp(1)
    ruled_out = int((wealth >= -math.log(_RISK)).sum())
    return float(_MEANS[max(0, ruled_out - 1)])
