"""Each image's name and first answers, kept long after its row has left the bank.

So a label can name an image as its caller does, and still counts when it comes days late.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from acclimate.bank import State
from acclimate.errors import FeedbackError

PART = "answers/"
_OPEN, _LABELLED = f"{PART}open", f"{PART}labelled"
_ENTRIES_A_BLOCK, _BYTES_AN_ENTRY = 512, 400
MOST_LATE_LABELS = 20_000


class Entry(NamedTuple):
    id: str
    name: str | None
    source: int
    adapted: int
    arrival: int
    late_label: int | None = None
    """One that came when the image had no row."""


@dataclass(frozen=True)
class _Block:
    """Compressed entries, with a hash of each id and name, so that a search opens few blocks."""

    hashes: Tensor
    content: Tensor

    @classmethod
    def pack(cls, entries: Collection[Entry]) -> Self:
        content = bytearray(zlib.compress(json.dumps(list(entries)).encode()))
        hashes = _hash({key for each in entries for key in each[:2] if key})
        return cls(hashes, torch.frombuffer(content, dtype=torch.uint8))

    def unpack(self) -> list[Entry]:
        return [Entry(*each) for each in json.loads(zlib.decompress(self.content.numpy()))]


class AnswerLog:
    """Its containers are replaced, never changed, so that an earlier `state_dict` stays true."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: dict[int, _Block] = {}
        self._open: dict[tuple[str, str | None], Entry] = {}
        self._set_labelled({})

    def add(self, entries: Iterable[Entry]) -> None:
        if not self._capacity:
            return
        self._open = self._open | {(each.id, each.name): each for each in entries}
        if len(self._open) >= _ENTRIES_A_BLOCK:
            number, kept = max(self._blocks, default=0) + 1, -(-self._capacity // _ENTRIES_A_BLOCK)
            blocks = self._blocks | {number: _Block.pack(self._open.values())}
            self._blocks, self._open = dict(list(blocks.items())[-kept:]), {}

    def find(self, keys: Collection[str], since: int = 0) -> dict[str, dict[str, Entry]]:
        """For each id or name that is known, its images by id. Each has its first answers from
        the clock `since` on, if it got any.
        """
        wanted, found = set(keys), defaultdict[str, dict[str, Entry]](dict)
        hashes = _hash(wanted)
        older = (b.unpack() for b in self._blocks.values() if torch.isin(b.hashes, hashes).any())
        for entry in chain(self.labelled.values(), *older, self._open.values()):
            for key in wanted.intersection(entry[:2]):
                first = found[key].get(entry.id, entry)
                name = key if key != entry.id else first.name or entry.name
                chosen = entry if first.arrival < since <= entry.arrival else first
                found[key][entry.id] = chosen._replace(name=name)
        return dict(found)

    def find_names(self, ids: Collection[str]) -> dict[str, str | None]:
        return {id_: images[id_].name for id_, images in self.find(ids).items() if id_ in images}

    def note_labels(self, entries: Mapping[str, Entry | None]) -> None:
        """These outlast the log. None withdraws one."""
        labelled = {id_: each for id_, each in {**self.labelled, **entries}.items() if each}
        if sum(each.late_label is not None for each in labelled.values()) > MOST_LATE_LABELS:
            raise FeedbackError(
                f"A stream holds at most {MOST_LATE_LABELS:,} labels for images that have left "
                "its bank: withdraw some."
            )
        self._set_labelled(labelled)

    def erase(self, id_: str) -> None:
        wanted = _hash([id_])
        self._blocks = {
            number: _Block.pack([each for each in block.unpack() if each.id != id_])
            if torch.isin(block.hashes, wanted).any()
            else block
            for number, block in self._blocks.items()
        }
        self._open = {key: each for key, each in self._open.items() if each.id != id_}
        self.note_labels({id_: None})

    def keep_only_names(self) -> None:
        """Of the bank's labelled images, for a copy of the stream."""
        self._blocks, self._open = {}, {}
        self.note_labels(dict.fromkeys(each.id for each in self.late))

    def count_bytes(self) -> int:
        packed = sum(each.hashes.nbytes + each.content.nbytes for each in self._blocks.values())
        return packed + _BYTES_AN_ENTRY * (len(self._open) + len(self.labelled))

    def state_dict(self) -> dict[str, State]:
        # A store writes a part again when its notes change.
        parts: dict[str, State] = {
            f"{PART}{number}": ({"hashes": len(each.hashes)}, vars(each))
            for number, each in self._blocks.items()
        }
        lists = {_OPEN: self._open.values(), _LABELLED: self.labelled.values()}
        return parts | {part: ({"entries": list(each)}, {}) for part, each in lists.items() if each}

    def load_state_dict(self, parts: Mapping[str, State]) -> None:
        def read(part: str) -> list[Entry]:
            return [Entry(*each) for each in parts[part][0]["entries"]] if part in parts else []

        names = (part.removeprefix(PART) for part in parts if part.startswith(PART))
        self._blocks = {
            number: _Block(**{n: each.cpu() for n, each in parts[f"{PART}{number}"][1].items()})
            for number in sorted(map(int, filter(str.isdecimal, names)))
        }
        self._open = {(each.id, each.name): each for each in read(_OPEN)}
        self._set_labelled({each.id: each for each in read(_LABELLED)})

    def _set_labelled(self, entries: dict[str, Entry]) -> None:
        self.labelled = entries
        self.late = [each for each in entries.values() if each.late_label is not None]
        self.late_table = torch.tensor([each[2:] for each in self.late]).long().view(-1, 4)
        """[late labels, 4]: source, adapted, arrival and label."""


def _hash(keys: Iterable[str]) -> Tensor:
    """A collision only costs time."""
    hashes = [zlib.crc32(key.encode(errors="replace")) >> 1 for key in keys]
    return torch.tensor(hashes, dtype=torch.int32)
