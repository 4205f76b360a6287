"""What a model is trained on, once its images have pseudolabels."""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from acclimate.imaging.augment import Augmentation
from acclimate.learners.losses import diversity_loss, entropy
from acclimate.learners.trainer import Trainer

_augment = Augmentation()
# A small crop of a part or a cell may miss what makes its class.
_augment_mildly = Augmentation(smallest_area=0.5)

_TEMPERATURE = 0.07
_KEY_MOMENTUM = 0.999
_KEYS = 4096
_EPOCHS_REMEMBERED = 5


class Base:
    """Cross-entropy of an augmented view on the pseudolabels, with logit adjustment (Menon et al.,
    ICLR 2021), so that the model does not learn the folder's class mix.
    """

    def __init__(self, trainer: Trainer, image_count: int) -> None:
        self.trainer = trainer

    def start_round(self, votes: Tensor) -> None:
        self._log_counts = (votes.argmax(1).bincount(minlength=votes.shape[1]) + 1).log()

    def measure_loss(
        self, images: Tensor, crops: Tensor, votes: Tensor, generator: torch.Generator
    ) -> Tensor:
        """`images` are positions in the collection, and `votes` their [batch, classes]."""
        logits, _ = self.trainer.run(_augment_mildly(crops, generator), training=True)
        return cross_entropy(logits + self._log_counts, votes.argmax(1))

    def tensors(self) -> dict[str, Tensor]:
        return self.trainer.tensors()


class Guided(Base):
    """Litrico et al., "Guiding Pseudo-labels with Uncertainty Estimation for Source-free
    Unsupervised Domain Adaptation", CVPR 2023.
    """

    def __init__(self, trainer: Trainer, image_count: int) -> None:
        super().__init__(trainer, image_count)
        self._key_model = copy.deepcopy(trainer)
        device, slots = trainer.device, min(_KEYS, image_count)
        self._keys = torch.zeros(slots, trainer.source.width, device=device)
        self._key_images = torch.full([slots], -1, device=device)
        self._history = torch.full([image_count, _EPOCHS_REMEMBERED], -1, device=device)

    def measure_loss(
        self, images: Tensor, crops: Tensor, votes: Tensor, generator: torch.Generator
    ) -> Tensor:
        logits, queries = self.trainer.run(_augment(crops, generator), training=True)
        keys = self._encode_keys(_augment(crops, generator))
        self._history[images] = torch.cat([votes.argmax(1)[:, None], self._history[images, :-1]], 1)
        excluded = shared_a_label(self._history[images], self._history[self._key_images])
        excluded |= self._key_images < 0
        loss = (
            negative_learning(logits, votes, generator)
            + contrast(normalize(queries), keys, self._keys, excluded)
            + diversity_loss(logits.softmax(1))
        )
        # Not in place: the old keys are still needed for the gradient.
        self._keys = torch.cat([keys, self._keys])[: len(self._keys)]
        self._key_images = torch.cat([images, self._key_images])[: len(self._keys)]
        return loss

    def tensors(self) -> dict[str, Tensor]:
        own = {"keys": self._keys, "key_images": self._key_images, "history": self._history}
        key_model = self._key_model.network.state_dict()
        return super().tensors() | own | {f"key.{name}": each for name, each in key_model.items()}

    @torch.no_grad()
    def _encode_keys(self, views: Tensor) -> Tensor:
        networks = self._key_model.network, self.trainer.network
        for slow, fast in zip(*(each.parameters() for each in networks), strict=True):
            slow.lerp_(fast, 1 - _KEY_MOMENTUM)
        return normalize(self._key_model.run(views, training=True)[1])


def negative_learning(logits: Tensor, votes: Tensor, generator: torch.Generator) -> Tensor:
    """Pushes down one random class that is not the pseudolabel, less where the vote is split."""
    classes = votes.shape[1]
    shift = torch.randint(1, classes, [len(votes)], generator=generator).to(votes.device)
    wrong = logits.softmax(1).gather(1, (votes.argmax(1) + shift)[:, None] % classes).flatten()
    weights = (-entropy(votes) / math.log(classes)).exp()
    return -(weights * (1 - wrong).clamp_min(1e-5).log()).mean()


def shared_a_label(first: Tensor, second: Tensor) -> Tensor:
    """[a, epochs] and [b, epochs] of pseudolabels, -1 for none, to [a, b]."""
    return ((first[:, None] == second) & (second >= 0)).any(2)


def contrast(queries: Tensor, keys: Tensor, negatives: Tensor, excluded: Tensor) -> Tensor:
    positive = (queries * keys).sum(1, keepdim=True)
    cosines = torch.cat([positive, (queries @ negatives.T).masked_fill(excluded, -torch.inf)], 1)
    return -(cosines / _TEMPERATURE).log_softmax(1)[:, 0].mean()
