"""Similarity that means the same whatever an extractor's cosine scale."""

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

# A few rows say little about where the stream's centre is, so it starts at the origin.
_CENTRE_PRIOR_ROWS = 8


def multiply(first: Tensor, second: Tensor) -> Tensor:
    """A large `first @ second`. On an AMD processor, oneDNN takes half the time of torch's MKL."""
    if first.is_cpu and torch.backends.mkldnn.is_available():
        return linear(first.to_mkldnn(), second.T).to_dense()
    return first @ second


def find_centre(features: Tensor) -> Tensor:
    return features.sum(0) / (len(features) + _CENTRE_PRIOR_ROWS)


def affinity(first: Tensor, second: Tensor, centre: Tensor) -> Tensor:
    """[a, width] and [b, width] to [a, b]: 0 for unrelated images, 1 for the same one."""
    return (normalize(first - centre) @ normalize(second - centre).T).clamp_(0, 1)


def measure_margin(logits: Tensor) -> float:
    """The median lead of the first logit over the second."""
    first, second = logits.topk(2).values.T
    return max(float((first - second).median()), 1e-4)
