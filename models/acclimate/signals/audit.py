"""What labels prove: the gain of the adapted answers over the model's own, and any harm.

Each image is judged by the answer that it first got. An unchanged answer makes no difference, so
the gain is the share of changed answers, times their mean outcome: 1 if the change fixed an error,
-1 if it made one, and 0 if both answers were wrong.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from acclimate.bank import UNLABELLED, Bank
from acclimate.bank.retention import limit_awaited
from acclimate.signals.confidence_sequence import bound_mean
from acclimate.types import ClassRecall, Gain, MeasuredAccuracy

_CLASSES_SHOWN = 32
# With fewer that confirm an answer, the labels are someone's corrections, and no fair sample.
_LEAST_CONFIRMED = 0.2


class Audit:
    """Of a bank as it is now."""

    def __init__(self, bank: Bank, late: Tensor | None = None) -> None:
        """`late` is an `AnswerLog.late_table`. Those images follow the bank's rows."""
        self._bank = bank
        label = bank.read_labels()
        table = torch.stack([bank.logits.argmax(1), bank.first_adapted, bank.arrival, label], 1)
        if late is not None and len(late):
            table = torch.cat([table, late[late[:, 2] >= bank.own_since].to(table.device)])
        self._source, self._adapted, self._arrival, self._label = table.T
        self._is_own: Tensor = self._arrival >= bank.own_since
        self._is_changed = self._is_own & (self._source != self._adapted)
        self._is_judged = self._is_own & (self._label != UNLABELLED)
        self._share = self._pad(bank.audit_share)
        self._is_drawn = self._share > 0
        self._outcome = (self._adapted == self._label).float() - (
            self._source == self._label
        ).float()

    def draw(self, count: int) -> list[int]:
        """Rows to label. Those that were drawn before and still lack a label come first."""
        bank, frame = self._bank, self._find_frame()
        rows = self._sort_as_drawn(bank.is_awaited).tolist()
        changed = frame & self._is_changed
        others = (changed & ~self._is_drawn).nonzero().flatten().tolist()
        # Seeded, so that a replay can be repeated; by the clock, so that each draw is new.
        random.Random(f"{bank.clock} {len(others)}").shuffle(others)
        is_judged, drawn = self._is_judged.tolist(), []
        while others and len(rows) < min(count, limit_awaited(bank.capacity)):
            # One that already has a label counts too, or the sample would lack such images.
            drawn.append(row := others.pop())
            rows += [] if is_judged[row] else [row]
        if drawn:
            bank.note_drawn(drawn, float(changed.sum() / frame.sum()))
        return rows[:count]

    def measure(self, class_names: Sequence[str]) -> MeasuredAccuracy | None:
        if not (rows := self._is_own & (self._label >= 0)).any():
            return None
        truth = self._label[rows]
        source, adapted = self._source[rows] == truth, self._adapted[rows] == truth
        return MeasuredAccuracy(
            labels=len(truth),
            source=average(source),
            adapted=average(adapted),
            gain=self._measure_gain(),
            classes=_list_recalls(truth, source, adapted, class_names),
        )

    def find_harm(self, since: int, costs: Tensor | None) -> str | None:
        """What the labels show, if it is harm. Only rows from the clock `since` on count."""
        bank = self._bank
        weights = bank.logits.new_ones(bank.logits.shape[1]) if costs is None else costs
        weights = weights / weights.max()
        outcome = self._outcome * weights[self._label]
        # An old gain must not hide what has happened since the images last changed.
        for start in sorted({since, max(since, bank.changed_at)}):
            is_recent = self._arrival >= start
            drawn, low, high = self._bound_sample(self._is_drawn & is_recent, outcome)
            if high < 0:
                return _describe_outcomes(outcome[drawn[self._is_judged[drawn]]])
            judged, changed = self._is_judged & is_recent, self._is_changed & is_recent
            if bound_mean(known := outcome[judged & changed])[1] >= 0:
                continue
            confirmed = (self._adapted == self._label)[judged & ~self._is_drawn].float().mean()
            is_fair = confirmed >= _LEAST_CONFIRMED and low <= 0
            # Even if every change that has no label were a fix.
            at_best = outcome.where(judged, weights[self._adapted])[changed & self._find_frame()]
            if is_fair or at_best.sum() < 0:
                return _describe_outcomes(known)
        return None

    def _measure_gain(self) -> Gain:
        bank, frame = self._bank, self._find_frame()
        changed, images = frame & self._is_changed, max(1, int(frame.sum()))
        known = self._outcome[changed & self._is_judged]
        # Certain, however the labels were chosen: at worst and at best for the images with none.
        value, doubt = float(known.sum()) / images, (int(changed.sum()) - len(known)) / images
        low, high = value - doubt, value + doubt
        largest = float(bank.audit_share.max()) or 1.0
        gains = self._share * self._outcome
        drawn, *sampled = self._bound_sample(self._is_drawn, gains / largest)
        if not len(drawn):
            return Gain(round(value, 4), round(low, 4), round(high, 4), 0)
        sampled = [largest * end for end in sampled]
        if images < bank.clock - bank.own_since:
            low, high = sampled
        elif sampled[0] <= high and low <= sampled[1]:
            low, high = max(low, sampled[0]), min(high, sampled[1])
        value = min(high, max(low, float(gains[drawn].mean())))
        labels, later = int(self._is_judged[drawn].sum()), bank.clock - bank.audited_at
        return Gain(round(value, 4), round(low, 4), round(high, 4), labels, later)

    def _bound_sample(self, drawn: Tensor, values: Tensor) -> tuple[Tensor, float, float]:
        """The drawn rows that count, and an interval for the mean of `values`, -1 to 1.

        Only the start of a draw is a random sample, since the user may label the rest in any
        order. So it ends before the first row with no label, or takes such rows at their worst.
        """
        rows = self._sort_as_drawn(drawn)
        is_judged = self._is_judged[rows]
        unbroken = rows[is_judged.cumprod(0).bool()]
        found = [(unbroken, *bound_mean(values[unbroken]))]
        if is_judged.sum() > len(unbroken):
            rows = rows[: int(is_judged.nonzero().max()) + 1]
            low, high = (
                bound_mean(values.where(self._is_judged, worst)[rows])[side]
                for side, worst in enumerate((-1, 1))
            )
            found.append((rows, low, high))
        return min(found, key=lambda each: each[2] - each[1])

    def _sort_as_drawn(self, mask: Tensor) -> Tensor:
        rows = mask.nonzero().flatten()
        return rows[self._bank.audit_place[rows].argsort(stable=True)]

    def _find_frame(self) -> Tensor:
        """A mask of the newest rows, back to the first gap: older ones are no fair sample."""
        bank = self._bank
        latest = bank.arrival.sort(descending=True).values
        unbroken = latest == bank.clock - 1 - torch.arange(len(bank), device=latest.device)
        return self._is_own & self._pad(bank.arrival >= bank.clock - unbroken.sum())

    def _pad(self, column: Tensor) -> Tensor:
        return torch.cat([column, column.new_zeros(len(self._label) - len(column))])


def average(values: Tensor) -> float:
    return round(float(values.float().mean()), 4)


def _describe_outcomes(outcomes: Tensor) -> str:
    broken, fixed = int((outcomes < 0).sum()), int((outcomes > 0).sum())
    return f"Of {len(outcomes)} labelled changes, {broken} made an error and {fixed} fixed one"


def _list_recalls(
    truth: Tensor, source: Tensor, adapted: Tensor, class_names: Sequence[str]
) -> list[ClassRecall]:
    """`source` and `adapted` mask the right answers. The classes that lost most come first."""
    columns = torch.stack([torch.ones_like(source), source, adapted, adapted & ~source], 1).long()
    classes, position = truth.unique(return_inverse=True)
    totals = columns.new_zeros(len(classes), 4).index_add_(0, position, columns)
    recalls = [
        ClassRecall(
            label=class_names[index] if class_names else str(index),
            class_index=index,
            labels=labels,
            source=round(before / labels, 4),
            adapted=round(after / labels, 4),
            fixed=fixed,
            broken=fixed + before - after,
        )
        for index, (labels, before, after, fixed) in zip(
            classes.tolist(), totals.tolist(), strict=True
        )
    ]
    return sorted(recalls, key=lambda each: each.fixed - each.broken)[:_CLASSES_SHOWN]
