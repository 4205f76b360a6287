"""The training loop: refresh the source's outputs, vote, and train on the votes."""

import math
import pkgutil
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import Bank
from acclimate.bank.reference import Reference
from acclimate.bank.search import search_torch
from acclimate.engines.encoder import Encoded
from acclimate.engines.renormaliser import can_renormalise
from acclimate.errors import ModelError
from acclimate.learners.trainer import Trainer
from acclimate.methods import find_method
from acclimate.offline.collection import Collection
from acclimate.offline.recipes import Base
from acclimate.offline.workspace import Workspace
from acclimate.options import RECIPES, Schedule

# The size of the authors' bank. A larger collection is shuffled into rounds of at most this.
_LARGEST_ROUND = 16_384
_ROWS_A_VOTE = 256
_LAST_REFRESH = 2048
_CHECKPOINT = "checkpoint"


def vote(
    images: Encoded,
    method: str,
    reference: Reference | None = None,
    labels: Tensor | None = None,
    renormalised: Tensor | None = None,
) -> Tensor:
    """[images, classes]: what a server's method would say of each, with all of them in its bank.

    `labels` are as in a `Collection`, and `renormalised` are the logits of that predictor.
    """
    # Twice the rows, so that every one counts as recent.
    bank = Bank(2 * len(images), reference)
    parts = torch.arange(len(images)).split(min(_ROWS_A_VOTE, bank.largest_batch))
    batches = [bank.add(images.select(part.tolist())) for part in parts]
    rows = torch.cat(batches)
    if renormalised is not None:
        bank.note_renormalised(rows, renormalised)
    if labels is not None:
        # As first answers, so that the method can tell corrections from confirmations.
        bank.note_adapted(rows, *reversed(images.logits.softmax(1).max(1)))
        bank.set_labels(
            {id_: at for id_, at in zip(images.ids, labels.tolist(), strict=True) if at >= 0}
        )
    voter = find_method(method)(bank, search_torch)
    return torch.cat([voter.predict(part) for part in batches])


class Training:
    def __init__(
        self,
        trainer: Trainer,
        collection: Collection,
        schedule: Schedule,
        reference: Reference | None = None,
    ) -> None:
        self._trainer = trainer
        self._collection = collection
        self._schedule = schedule
        self._reference = reference
        self._recipe: Base = pkgutil.resolve_name(RECIPES[schedule.recipe])(
            trainer, len(collection)
        )
        # BatchNorm makes a layer blind to the scale of its weights, and so allows far larger steps.
        self._learning_rate = schedule.learning_rate or (0.02 if trainer.batch_norms else 0.002)
        trainer.create_optimiser(list(trainer.network.parameters()), weight_decay=5e-4)
        trainer.freeze_first_layers()
        self._votes = torch.zeros(len(collection), len(trainer.source.labels.names))
        """Each epoch halves the weight of the earlier ones."""
        self._rounds_an_epoch = math.ceil(len(collection) / _LARGEST_ROUND)
        self._rounds = schedule.epochs * self._rounds_an_epoch

    @torch.no_grad()
    def run(self, workspace: Workspace, progress: Callable[[int], object]) -> None:
        """Carries on from the workspace's checkpoint. `progress` counts images trained on."""
        done = 0
        if _CHECKPOINT in workspace:
            tensors, notes = workspace.load(_CHECKPOINT)
            # The first release's checkpoints have no votes.
            tensors = {"votes": self._votes} | tensors
            for name, tensor in self._list_tensors().items():
                tensor.copy_(tensors[name])
            done = int(notes["rounds"])
            progress(done * len(self._collection) // self._rounds_an_epoch)
        for number in range(done, self._rounds):
            self._train_round(number, progress)
            workspace.save(_CHECKPOINT, self._list_tensors(), {"rounds": str(number + 1)})
        self._refresh(self._choose_images(0)[:_LAST_REFRESH], adapted=True)

    def _list_tensors(self) -> dict[str, Tensor]:
        return self._recipe.tensors() | {"votes": self._votes}

    def _choose_images(self, number: int) -> Tensor:
        epoch, part = divmod(number, self._rounds_an_epoch)
        generator = torch.Generator().manual_seed(hash((self._schedule.seed, epoch)))
        shuffled = torch.randperm(len(self._collection), generator=generator)
        return shuffled.tensor_split(self._rounds_an_epoch)[part]

    def _train_round(self, number: int, progress: Callable[[int], object]) -> None:
        images, device = self._choose_images(number), self._trainer.device
        outputs = self._refresh(images, adapted=number > 0)
        renormalised = None
        if not number and can_renormalise(self._trainer.source):
            renormalised = self._refresh(images, adapted=True).logits
        labels = self._collection.labels[images]
        votes = vote(outputs, self._schedule.method, self._reference, labels, renormalised)
        self._votes[images] = normalize(self._votes[images] + votes.cpu(), p=1)
        self._recipe.start_round(votes := self._votes[images].to(device))
        generator = torch.Generator().manual_seed(hash((self._schedule.seed, number, 1)))
        batches = self._split(torch.arange(len(images)))
        crops = self._collection.read(
            (images[batch] for batch in batches), self._trainer.source.preprocessing
        )
        for step, (batch, pixels) in enumerate(zip(batches, crops, strict=True)):
            share_done = (number + step / len(batches)) / self._rounds
            rate = self._learning_rate * (1 + math.cos(math.pi * share_done)) / 2
            with torch.enable_grad():
                loss = self._recipe.measure_loss(
                    images[batch].to(device), pixels.to(device), votes[batch], generator
                )
                self._trainer.descend(loss, rate)
            progress(len(batch))

    def _refresh(self, images: Tensor, *, adapted: bool) -> Encoded:
        """The model's outputs on plain views. Once `adapted`, they also set BatchNorm's statistics,
        which training leaves at those of the strong views.
        """
        batches = self._split(images)
        outputs = []
        for count, crops in enumerate(
            self._collection.read(batches, self._trainer.source.preprocessing), 1
        ):
            self._trainer.set_statistics_momentum(1 / count)
            outputs.append(self._trainer.run(crops, training=adapted))
        logits, features = map(torch.cat, zip(*outputs, strict=True))
        if not logits.isfinite().all():
            raise ModelError("The model's output is no longer finite: use a lower learning rate.")
        generic = self._collection.generic_features[images].to(logits.device)
        return Encoded(list(map(str, images.tolist())), logits, normalize(features), generic)

    def _split(self, images: Tensor) -> tuple[Tensor, ...]:
        """Into batches of even size: BatchNorm cannot train on a last batch of one."""
        return images.tensor_split(max(1, len(images) // self._schedule.batch_size))
