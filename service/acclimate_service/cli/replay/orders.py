"""The orders in which a domain's images can arrive."""

import random
from collections import Counter
from collections.abc import Sequence

_RSUT_IMBALANCE = 10


def arrange(classes: Sequence[str] | Sequence[int], order: str, rng: random.Random) -> list[int]:
    """Each image's class, to the positions of the images to send, in turn."""
    positions = rng.sample(range(len(classes)), len(classes))
    if order == "sorted":
        return sorted(positions, key=lambda at: classes[at])
    if order == "rsut":
        sizes = Counter[str | int](classes)
        for rank, name in enumerate(sorted(sizes, reverse=True)):
            share = _RSUT_IMBALANCE ** (-rank / max(1, len(sizes) - 1))
            sizes[name] = max(1, round(sizes[name] * share))
        kept = []
        for at in positions:
            sizes[classes[at]] -= 1
            if sizes[classes[at]] >= 0:
                kept.append(at)
        # What was kept has its rare classes at the front.
        return rng.sample(kept, len(kept))
    return positions
