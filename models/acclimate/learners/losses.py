"""Terms that several learners and recipes share."""

from torch import Tensor


def entropy(probabilities: Tensor) -> Tensor:
    """[..., classes] to [...], in nats."""
    return -(probabilities * probabilities.clamp_min(1e-12).log()).sum(-1)


def diversity_loss(probabilities: Tensor) -> Tensor:
    """Lowest when a batch uses every class equally."""
    return -entropy(probabilities.mean(0))
