"""Labelled images from the model's own domain, as features."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

_NEIGHBOURS, _SAMPLED = 3, 500
# Of the mean distance between two images. A set may hold many near-copies of each.
_LEAST_SPACING = 0.1


@dataclass(frozen=True, eq=False)
class Reference:
    """On the models' device. All streams share one, so nothing may write to it."""

    generic_features: Tensor
    """[images, width], unit length"""
    logits: Tensor | None
    """[images, classes], from the frozen source, unless that is external and gave none"""
    label: Tensor
    """[images], class indices"""

    def measure_distance(self, features: Tensor) -> Tensor:
        """To the nearest reference images, as a multiple of what is usual among themselves."""
        return self._list_distances(features)[:, :-1].mean(1).clamp_min(1e-4) / self._spacing

    @cached_property
    def _spacing(self) -> float:
        features = self.generic_features
        nearest = self._list_distances(features[:: 1 + len(features) // _SAMPLED])[:, 1:]
        least = _LEAST_SPACING * float(features.var(0).sum())
        return max(float(nearest.mean(1).median()), least, 1e-4)

    def _list_distances(self, features: Tensor) -> Tensor:
        count = min(_NEIGHBOURS + 1, len(self.label))
        return 1 - (features @ self.generic_features.T).topk(count).values
