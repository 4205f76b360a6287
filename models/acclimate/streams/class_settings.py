"""What a user knows of a stream's classes: which can occur, how often, and what a miss costs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import Bank
from acclimate.bank.views import BankView, ClassView
from acclimate.classifiers.labels import Labels
from acclimate.errors import LabelError, SettingError
from acclimate.options import DEFAULT

CLASS_SETTINGS = ("classes", "priors", "costs")
_LOWEST, _HIGHEST = 1e-9, 1e9
_RECENT_ROWS = 256


@dataclass(frozen=True)
class ClassSettings:
    """By class index, as the user gave them. One that is empty is not set."""

    count: int
    """Of the model's classes."""
    classes: Sequence[int] = ()
    priors: Mapping[int, float] = field(default_factory=dict)
    costs: Mapping[int, float] = field(default_factory=dict)

    def change(self, given: Mapping[str, Any], labels: Labels) -> Self:
        """`given` names its classes as a user does."""
        changes: dict[str, Any] = {}
        for name in given.keys() & CLASS_SETTINGS:
            read = _read_classes if name == "classes" else _read_numbers
            is_default = isinstance(given[name], str) and given[name] == DEFAULT
            changes[name] = (
                getattr(ClassSettings(0), name) if is_default else read(name, given[name], labels)
            )
        changed = replace(self, **changes)
        changed._check_priors(labels)
        return changed

    def describe(self, names: Sequence[str]) -> dict[str, Any]:
        counts = Counter(names if self.list_named() else ())

        def name(index: int) -> str:
            """In a way that can be given back."""
            return names[index] if counts[names[index]] == 1 else str(index)

        return {
            "classes": list(map(name, self.classes)) or None,
            "priors": {name(index): value for index, value in self.priors.items()} or None,
            "costs": {name(index): value for index, value in self.costs.items()} or None,
        }

    def save(self) -> dict[str, Any]:
        pairs = {"priors": list(self.priors.items()), "costs": list(self.costs.items())}
        return {"classes": list(self.classes), **pairs}

    @classmethod
    def load(cls, count: int, notes: Mapping[str, Any]) -> Self:
        priors, costs = (dict(notes.get(name, ())) for name in ("priors", "costs"))
        return cls(count, tuple(notes.get("classes", ())), priors, costs)

    def list_named(self) -> set[int]:
        return {*self.classes, *self.priors, *self.costs}

    def renumber(self, moves: Mapping[int, int]) -> Self:
        priors, costs = (
            {moves[index]: value for index, value in each.items()}
            for each in (self.priors, self.costs)
        )
        classes = tuple(sorted(moves[index] for index in self.classes))
        return replace(self, classes=classes, priors=priors, costs=costs)

    def view(self, bank: BankView) -> BankView:
        """What a method should read. `widen` turns its answers back."""
        return ClassView(bank, self.classes) if self.classes else bank

    def narrow(self, scores: Tensor) -> Tensor:
        return scores[:, list(self.classes)] if self.classes else scores

    def widen(self, answers: Tensor) -> Tensor:
        if not self.classes:
            return answers
        wide = answers.new_zeros(len(answers), self.count)
        wide[:, list(self.classes)] = answers
        return wide

    def apply_priors(self, answers: Tensor, bank: Bank) -> Tensor:
        """Bayes' rule, but only as far as the recent answers are from the priors: a model that
        was trained on the same mix has them built in, and must not get them twice.
        """
        if not self.priors:
            return answers
        shares = answers.new_tensor(self._list_shares())
        recent = bank.answer[bank.newest(_RECENT_ROWS)]
        seen = normalize(self.narrow(recent.bincount(minlength=self.count)[None]) + 1.0, p=1)
        even, one = shares * len(shares), torch.ones_like(shares)
        weights = (shares / seen).clamp(even.minimum(one), even.maximum(one))
        return normalize(answers * self.widen(weights), p=1, eps=1e-30)

    def weigh(self, answers: Tensor) -> Tensor:
        """A new tensor, whose largest class has the least expected cost."""
        costs = self.list_costs(answers)
        return answers.clone() if costs is None else answers * costs

    def list_costs(self, like: Tensor) -> Tensor | None:
        """[classes], or None if all misses cost the same."""
        if not self.costs:
            return None
        costs = [self.costs.get(index, 1.0) for index in range(self.count)]
        return torch.tensor(costs, device=like.device)

    @property
    def _possible(self) -> Sequence[int]:
        return self.classes or range(self.count)

    def _list_shares(self) -> list[float]:
        """Of the possible classes. Those with no prior divide what is left among them."""
        total, others = sum(self.priors.values()), len(self._possible) - len(self.priors)
        if not others:
            return [self.priors[index] / total for index in self._possible]
        return [self.priors.get(index, (1 - total) / others) for index in self._possible]

    def _check_priors(self, labels: Labels) -> None:
        if impossible := self.priors.keys() - self._possible:
            raise SettingError(
                f"priors has {labels.names[min(impossible)]!r}, which is not in classes."
            )
        others = [index for index in self._possible if index not in self.priors]
        if others and math.fsum(self.priors.values()) > 1 - _LOWEST:
            raise SettingError(
                f"priors leaves no share for {labels.names[others[0]]!r}: give it one, or list "
                "the classes that can occur in classes."
            )


def _find(setting: str, name: object, labels: Labels) -> int:
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise SettingError(f"{setting} takes class names or indices, not {name!r}.")
    try:
        return labels.index(name if isinstance(name, str) else int(name))
    except LabelError as error:
        raise LabelError(f"In {setting}, {error}.") from None


def _read_classes(setting: str, given: object, labels: Labels) -> tuple[int, ...]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise SettingError(f"{setting} must be a list of class names, or {DEFAULT!r}.")
    classes = {_find(setting, name, labels) for name in given}
    if len(classes) < 2:
        raise SettingError(f"{setting} must name at least two classes, or be {DEFAULT!r}.")
    return tuple(sorted(classes))


def _read_numbers(setting: str, given: object, labels: Labels) -> dict[int, float]:
    if not (isinstance(given, Mapping) and given):
        raise SettingError(f"{setting} must give class names a number each, or be {DEFAULT!r}.")
    numbers = {}
    for name, value in given.items():
        if (index := _find(setting, name, labels)) in numbers:
            raise SettingError(f"{setting} names {labels.names[index]!r} twice.")
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and _LOWEST <= value <= _HIGHEST):
            raise SettingError(
                f"In {setting}, {name!r} must have a number from {_LOWEST:g} to {_HIGHEST:g}, "
                f"not {value!r}."
            )
        numbers[index] = float(value)
    return numbers
