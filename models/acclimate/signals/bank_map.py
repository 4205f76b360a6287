"""Lays images out on a plane, by t-SNE (van der Maaten and Hinton, 2008) on their neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

MOST_POINTS = 400
_NEIGHBOURS = 12
_STEPS, _EARLY_STEPS = 160, 40


def lay_out(features: Tensor) -> Tensor:
    """[rows, width] to [rows, 2], from 0 to 1. The same features give the same map."""
    count, centred = len(features), normalize(features - features.mean(0))
    if count < 3:
        return torch.linspace(0.3, 0.7, count)[:, None].expand(count, 2)
    similarities = centred @ centred.T
    # Starting from the two main axes keeps one map much like the next.
    axes = torch.linalg.eigh(similarities).eigenvectors[:, -2:]
    points = 0.01 * axes * axes.pow(3).sum(0).sign()
    nearest = similarities.fill_diagonal_(-2).topk(min(_NEIGHBOURS, count - 1)).indices
    links = torch.zeros_like(similarities).scatter_(1, nearest, 1.0)
    links = (links + links.T) / (2 * links.sum())
    velocity = torch.zeros_like(points)
    for step in range(_STEPS):
        closeness = (1 / (1 + torch.cdist(points, points).square())).fill_diagonal_(0)
        pull = 4 * links if step < _EARLY_STEPS else links
        forces = (pull - closeness / closeness.sum()) * closeness
        gradient = forces.sum(1, keepdim=True) * points - forces @ points
        velocity = 0.8 * velocity - count / 2 * gradient
        points = points + velocity
    low, high = points.aminmax(dim=0)
    return torch.div(points - low, (high - low).clamp_min(1e-9))
