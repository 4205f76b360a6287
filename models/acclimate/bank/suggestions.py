"""Picks the images whose true labels would teach a stream most."""

import torch

from acclimate.bank import Bank
from acclimate.bank.geometry import affinity, find_centre

# The newest rows are the best guess at what comes next.
_FEWEST_CANDIDATES = 128


def suggest_rows(bank: Bank, count: int) -> list[int]:
    """Each pick is near the most doubtful recent rows that no label or earlier pick is near."""
    if not bank.has_evidence:
        return []
    rows, labelled = bank.newest(max(_FEWEST_CANDIDATES, 4 * count)), bank.is_labelled
    features = bank.generic_features
    centre = find_centre(features[~bank.is_near_duplicate])
    reach = affinity(features[rows], features[rows], centre).square()
    covered = torch.zeros_like(reach[0])
    if bank.label_count:
        covered = affinity(features[rows], features[labelled], centre).amax(1).square()
    doubt, taken = 1 - bank.confidence[rows], (labelled | bank.is_unknown)[rows]
    picks = []
    for _ in range(min(count, int((~taken).sum()))):
        best = ((reach - covered).clamp_min_(0) @ doubt).masked_fill(taken, -1).argmax()
        covered, taken[best] = covered.maximum(reach[best]), True
        picks.append(int(rows[best]))
    return picks
