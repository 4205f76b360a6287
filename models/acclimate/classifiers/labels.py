"""A model's class names, and the other names by which people know each class."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from acclimate.errors import LabelError
from acclimate.options import UNKNOWN


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]
    aliases: Sequence[Sequence[str]] = ()
    """For each class, its WordNet id and synonyms, where it has any."""

    def __len__(self) -> int:
        return len(self.names)

    def find_name(self, name: str) -> list[int]:
        """The classes of this name, in any letter case."""
        exact = [index for index, each in enumerate(self.names) if each == name]
        return exact or self._by_name.get(_fold(name), [])

    def index(self, label: str | int) -> int:
        """Finds a class by name in any letter case, then by alias, then by index."""
        key = _fold(str(label))
        if isinstance(label, str):
            matches = self.find_name(label) or self._by_alias.get(key, [])
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise LabelError(f"{label!r} names the classes {matches}: use one of these indices")
        if key.isdecimal() and len(key) < 10 and int(key) < len(self):
            return int(key)
        close = get_close_matches(key, self._by_name, n=2, cutoff=0.8)
        guesses = " or ".join(repr(self.names[self._by_name[name][0]]) for name in close)
        hint = f" (did you mean {guesses}?)" if close else ""
        raise LabelError(f"{label!r} is not one of the model's {len(self)} classes{hint}")

    def describe(self, index: int) -> str | int:
        """In a way that `index` reads back."""
        return self.names[index] if len(self.find_name(self.names[index])) == 1 else index

    def is_unknown(self, label: str | int) -> bool:
        """Whether it says "of no class". A class of the same name comes first."""
        return _fold(str(label)) == UNKNOWN and not self.find_name(UNKNOWN)

    def has_moved(self, former: Mapping[int, str]) -> bool:
        """Whether any of these names is now at another index."""
        return any(at not in (self.find_name(name) or [at]) for at, name in former.items())

    def follow(self, former: Mapping[int, str], indices: Iterable[int]) -> dict[int, int]:
        """The index now of each of these classes, from the names that all the classes had."""
        known, moves = set(map(_fold, former.values())), {}
        for index in indices:
            if index not in former:
                raise LabelError("its labels are from a time when the classes had another order")
            matches = self.find_name(former[index])
            # A new name in the place of one that is gone is a renaming.
            if index in matches or not (matches or _fold(self.names[index]) in known):
                matches = [index]
            if len(matches) != 1:
                raise LabelError(
                    f"its labels include {former[index]!r}, which is now the name of "
                    f"{len(matches)} classes, and {self.names[index]!r} has taken its place"
                )
            moves[index] = matches[0]
        return moves

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return _invert([[name] for name in self.names])

    @cached_property
    def _by_alias(self) -> dict[str, list[int]]:
        return _invert(self.aliases)


def _invert(names_by_class: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    classes = defaultdict(list)
    for index, names in enumerate(names_by_class):
        for key in {_fold(name) for name in names}:
            classes[key].append(index)
    return dict(classes)


def _fold(name: str) -> str:
    # Folder names spell spaces as underscores, and macOS stores their accents decomposed.
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()
