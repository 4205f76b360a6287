"""How a model's outputs are read: as logits, or as scores that it has already squashed."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from acclimate.errors import ModelError

SIGMOID_LOGITS = "sigmoid logits"
"""Logits that the owner passes through a sigmoid, outside the model."""

# Loose, since the model may be in half precision.
_ROUNDING = 0.01
# A quantised softmax counts in 256ths or 255ths, and some models give per cent.
_LEVELS, _TOTALS = (256, 255), (1, 100, 255, 256)
_LEAST_SIGMOID = 1e-7


@dataclass(frozen=True)
class Outputs:
    kind: str = "logits"
    """One of `options.OUTPUTS`, or SIGMOID_LOGITS."""
    total: float = 1
    """The output that stands for certainty."""
    floor: float = torch.finfo().tiny
    """What a probability of 0 is taken for. A quantised one was rounded down from more."""
    is_single: bool = False
    """Whether there is one output, which is for the second of two classes."""

    @classmethod
    def detect(cls, name: str, usual: Tensor, extreme: Tensor, kind: str) -> Self:
        """From [images, classes] of pictures, and of inputs far outside them, which show only the
        outputs' range. `kind` is the user's word, or auto.
        """
        usual, probed = (
            each[each.isfinite().all(1)] for each in (usual, torch.cat([usual, extreme]))
        )
        if usual.shape[1] == 1:
            is_share = bool(((probed >= 0) & (probed <= 1)).all()) and kind != "logits"
            # A sigmoid reaches 1 long before it reaches 0, and both ends must weigh the same.
            return cls("probabilities" if is_share else "logits", 1, _LEAST_SIGMOID, is_single=True)
        if kind == "logits" or not len(usual):
            return cls("logits" if kind == "auto" else kind)
        is_positive = bool((probed >= 0).all())
        is_share = is_positive and bool((probed <= 1 + _ROUNDING).all())
        if is_positive and kind != "sigmoid":
            if is_share and (step := _find_step(usual)):
                return cls("probabilities", floor=step / 2)
            if (
                1 < probed.max() <= _LEVELS[0]
                and usual.equal(usual.round())
                and _find_step(usual / _LEVELS[0])
            ):
                return cls("probabilities", _LEVELS[0], floor=0.5 / _LEVELS[0])
            total = min(_TOTALS, key=lambda each: abs(each - float(usual.sum(1).mean())))
            if ((usual.sum(1) / total - 1).abs() < _ROUNDING).all():
                return cls("probabilities", total)
        if kind == "probabilities" and not is_share:
            raise ModelError(
                f"{name} gives outputs from {probed.min():.3g} to {probed.max():.3g}, which are "
                "not probabilities: leave --outputs out."
            )
        if not is_share:
            return cls(SIGMOID_LOGITS if kind == "sigmoid" else "logits")
        if kind == "auto" and ((usual > 0.5).sum(1) > 1).any():
            raise refuse_multi_label(name, "gives several classes a sigmoid score over 0.5 at once")
        return cls("sigmoid" if kind == "auto" else kind)

    def read_scores(self, outputs: Tensor) -> Tensor:
        """[batch, classes] to the model's own confidences."""
        outputs = self._pair(outputs)
        if self.kind == SIGMOID_LOGITS:
            return outputs.sigmoid()
        return outputs.softmax(1) if self.kind == "logits" else outputs / self.total

    def read_logits(self, outputs: Tensor) -> Tensor:
        outputs = self._pair(outputs)
        if self.kind == "sigmoid":
            return outputs.logit(_LEAST_SIGMOID)
        if self.kind == "probabilities":
            return (outputs / self.total).clamp_min(self.floor).log()
        return outputs

    def _pair(self, outputs: Tensor) -> Tensor:
        if not self.is_single:
            return outputs
        return (
            pair_logit(outputs) if self.kind == "logits" else torch.cat([1 - outputs, outputs], 1)
        )


def pair_logit(logits: Tensor) -> Tensor:
    """[batch, 1] to two logits, whose softmax is its sigmoid. Wider ones stay as they are."""
    return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits


def refuse_multi_label(name: str, evidence: str) -> ModelError:
    return ModelError(
        f"{name} {evidence}, as a multi-label model does, and acclimate gives each image one "
        "class. If exactly one applies to each of your images, give `--outputs sigmoid`."
    )


def _find_step(probed: Tensor) -> float | None:
    """Of a quantised softmax, whose sum is off by up to half a step for each class."""
    for levels in _LEVELS:
        counts = probed * levels
        # Relative, since a very sure softmax is also near 0 and 1.
        is_quantised = torch.allclose(counts, counts.round(), rtol=1e-3, atol=0)
        highest = levels + (counts > 0).sum(1) / 2 + 1
        lowest = levels - counts.shape[1] / 2 - 1
        if is_quantised and ((lowest <= counts.sum(1)) & (counts.sum(1) <= highest)).all():
            return 1 / levels
    return None
