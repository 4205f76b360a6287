"""Labelled images from the model's own domain, as features."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Reference:
    """On the models' device. All streams share one, so nothing may write to it."""

    generic_features: Tensor
    """[images, width], unit length"""
    logits: Tensor
    """[images, classes], from the frozen source"""
    label: Tensor
    """[images], class indices"""
