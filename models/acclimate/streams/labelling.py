"""A stream's true labels: those of its bank's rows, and those that came after a row had gone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.bank import UNLABELLED, Bank
from acclimate.bank.answer_log import AnswerLog, Entry
from acclimate.errors import FeedbackError, UnknownImageError, abridge


@dataclass(frozen=True)
class Labelling:
    bank: Bank
    log: AnswerLog

    @property
    def count(self) -> int:
        return self.bank.label_count + self.bank.unknown_count + len(self.log.late)

    def note_answers(self, rows: Tensor, names: Sequence[str | None]) -> None:
        self.log.add(self._describe_rows(rows, names))

    def identify(self, keys: Collection[str]) -> list[Entry]:
        """The image that each id or name stands for."""
        logged, entries, missing = self.log.find(keys, self.bank.own_since), [], []
        for key in keys:
            images = logged.get(key, {})
            if key in images:
                entries.append(images[key])
            elif key in self.bank:
                entries += self._describe_rows(self.bank.find_rows([key]), [None])
            elif len(images) > 1:
                raise FeedbackError(
                    f"{len(images)} different images were sent under the name {key[:200]!r}: "
                    "give the id, or send each image with a name of its own."
                )
            else:
                entries += images.values()
                missing += [] if images else [repr(key[:64])]
        if missing:
            raise UnknownImageError(
                f"Unknown or evicted id {abridge(missing)}: no image has that id or name."
            )
        return entries

    def set_labels(self, classes: Mapping[str, int | None]) -> None:
        """By id or name: all of them, or none. None withdraws a label."""
        try:
            entries = self.identify(classes)
        except UnknownImageError as error:
            raise FeedbackError(f"{error} Post the image again, then label it.") from None
        labels, noted = dict[str, int | None](), dict[str, Entry | None]()
        for entry, label in zip(entries, classes.values(), strict=True):
            if labels.setdefault(entry.id, label) != label:
                raise FeedbackError(f"The image {entry.id} has two names, with different labels.")
            late = None if entry.id in self.bank else label
            noted[entry.id] = None if label is None else entry._replace(late_label=late)
        before = {id_: self.log.labelled.get(id_) for id_ in noted}
        self.log.note_labels(noted)
        try:
            self.bank.set_labels({id_: each for id_, each in labels.items() if id_ in self.bank})
        except FeedbackError:
            self.log.note_labels(before)
            raise

    def list_labels(self) -> list[tuple[str, str | None, int]]:
        """Each labelled image's id, name and class, oldest first."""
        bank = self.bank
        found = [(each.arrival, each.id, each.late_label or 0) for each in self.log.late]
        if bank:
            labels = bank.read_labels().tolist()
            rows = zip(bank.arrival.tolist(), bank.ids, labels, strict=True)
            found += [row for row in rows if row[2] != UNLABELLED]
        names = {id_: each.name for id_, each in self.log.labelled.items()}
        return [(id_, names.get(id_), label) for _, id_, label in sorted(found)]

    def renumber_late(self, moves: Mapping[int, int]) -> None:
        late = {each.id: (each, each.late_label or 0) for each in self.log.late}
        self.log.note_labels(
            {id_: each._replace(late_label=moves.get(at, at)) for id_, (each, at) in late.items()}
        )

    def _describe_rows(self, rows: Tensor, names: Sequence[str | None]) -> list[Entry]:
        bank = self.bank
        columns = rows, bank.logits[rows].argmax(1), bank.first_adapted[rows], bank.arrival[rows]
        table = torch.stack(columns, 1)
        return [
            Entry(bank.ids[row], name, *values)
            for (row, *values), name in zip(table.tolist(), names, strict=True)
        ]
