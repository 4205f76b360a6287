"""A model's class names, and the other names by which people know each class."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Self

from acclimate.errors import LabelError, ModelError, first_line


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]
    aliases: Sequence[Sequence[str]] = ()
    """For each class, its WordNet id and synonyms, where it has any."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads one name a line, in the order of the model's outputs."""
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").strip().splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(
                f"Cannot read the labels file {path} ({first_line(error)}): "
                "give a UTF-8 text file with one class name a line."
            ) from error
        names = [line.strip() for line in lines]
        if "" in names:
            raise ModelError(
                f"Line {names.index('') + 1} of {path} is blank: "
                "give one class name a line, in the order of the model's outputs."
            )
        return cls(names)

    def __len__(self) -> int:
        return len(self.names)

    def index(self, label: str | int) -> int:
        """Finds a class by name in any letter case, then by alias, then by index."""
        key = _fold(str(label))
        if isinstance(label, str):
            exact = [index for index, name in enumerate(self.names) if name == label]
            matches = exact or self._by_name.get(key) or self._by_alias.get(key, [])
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
