"""A stream's state as named parts of bytes, of which only those that changed are written again.

docs/state.md describes the format. It holds no pickle and no pixels.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import safetensors
import torch

from acclimate.bank import State, answer_log
from acclimate.errors import SettingError, StateError, first_line
from acclimate.streams import shortcut
from acclimate.streams.records import join_rows, list_layout, pack, split_rows, unpack
from acclimate.streams.stream import Stream

FORMAT = 1
type Changes = dict[str, bytes | None]
"""New contents, by part. None removes the part."""
_FITS = ("method/", "learned-method/", shortcut.PART)
_WEIGHTS = ("learner", "weights/", "unused-")
_PROMPT = ("monitor", answer_log.PART)
_SMALL_FIT_BYTES = 2**20
_CPU = torch.device("cpu")


class Journal:
    """Knows what a store has been given of one stream. Use it under the stream's lock."""

    def __init__(self, stream: Stream) -> None:
        """For a store that has nothing of it yet."""
        self.stream = stream
        self._stamps: dict[str, Any] = {}
        """For each part in the store, a value that changes whenever its content does."""
        self._row_bytes = 0
        """Collected since the last fit was."""

    @classmethod
    def restore(
        cls,
        stream: Stream,
        parts: Mapping[str, bytes],
        device: torch.device,
        former_names: Mapping[int, str],
    ) -> Self:
        """Loads the parts into a new stream."""
        journal = cls(stream)
        try:
            state = decode_parts(parts, device)
            head = state["head"][0]
            head["label_names"] = {**former_names, **head.get("label_names", {})}
            stream.load_state_dict(state)
        except (LookupError, ValueError, TypeError, SettingError, safetensors.SafetensorError) as e:
            raise StateError(
                f"The stored stream {stream.name!r} cannot be read ({first_line(e)})."
            ) from e
        journal._stamps = dict.fromkeys(parts) | journal._stamp(state)
        return journal

    @property
    def unsaved_steps(self) -> int:
        learning, stamp = self.stream.learning, self._stamps.get("learner")
        return learning.steps - (stamp[1]["steps"] if stamp else 0) if learning else 0

    def collect(self, *, bulk: bool, final: bool = False) -> Changes:
        """What has changed since the last call, and always the head.

        A learner's weights and the methods' fits are large, and wait for a call with `bulk`. Any
        image changes the whole of a fit, so unless the call is `final`, a large one also waits
        until as many bytes of rows have been written.
        """
        state = self.stream.state_dict()
        stamps = self._stamp(state)
        changes: Changes = dict.fromkeys(self._stamps.keys() - stamps.keys())
        due = [part for part, stamp in stamps.items() if self._stamps.get(part) != stamp]
        # A change of learner is written whole, or the head would name one over another's weights.
        bulk |= final or any(part.startswith(_WEIGHTS) for part in changes)
        bulk |= any(part.startswith(("unused-", "frozen/")) for part in due)
        head, columns = state["head"]
        rows = join_rows(columns, [int(part[4:]) for part in due if part.startswith("row/")])
        self._row_bytes += sum(map(len, rows.values()))
        head = head | {"format": FORMAT, "row_layout": list_layout(columns)}
        changes |= rows | {"head": pack(head, {n: c for n, c in columns.items() if c.ndim == 1})}
        fit_bytes = sum(t.nbytes for p in due if p.startswith(_FITS) for t in state[p][1].values())
        has_fits = final or (bulk and fit_bytes <= self._row_bytes + _SMALL_FIT_BYTES)
        if has_fits and fit_bytes:
            self._row_bytes = 0
        for part, record in _split_records(state).items():
            is_wanted = has_fits if part.startswith(_FITS) else bulk or part.startswith(_PROMPT)
            if is_wanted and self._stamps.get(part) != stamps[part]:
                changes[part] = pack(*record)
        self._stamps = {
            part: stamp if part in changes else self._stamps[part]
            for part, stamp in stamps.items()
            if part in changes or part in self._stamps
        }
        return changes

    def mark_unsaved(self, parts: Iterable[str]) -> None:
        """For changes that did not reach the store."""
        self._stamps |= dict.fromkeys(parts)

    def _stamp(self, state: Mapping[str, State]) -> dict[str, Any]:
        head, columns = state["head"]
        layout, bank = list_layout(columns), self.stream.bank
        revisions = bank.revision.tolist() if bank else []
        stamps: dict[str, Any] = {f"row/{row}": (at, layout) for row, at in enumerate(revisions)}
        stamps["head"] = None
        for part, (notes, tensors) in state.items():
            if part != "head":
                names = _split_records({part: (notes, tensors)})
                learner = part == "learner" and head["learning"]["learner"]
                stamps |= dict.fromkeys(names, (learner, notes))
        return stamps


def _name_weights(part: str) -> str | None:
    """The prefix of a learner's tensors. Each is a part, since stores limit a value's size."""
    kind, slash, learner = part.partition("/")
    return kind.replace("learner", "weights") + f"{slash}{learner}/" if "learner" in kind else None


def _split_records(state: Mapping[str, State]) -> dict[str, State]:
    records: dict[str, State] = {}
    for part, (notes, tensors) in state.items():
        if prefix := _name_weights(part):
            records[part] = notes, {}
            records |= {prefix + name: ({}, {"value": each}) for name, each in tensors.items()}
        elif part != "head":
            records[part] = notes, tensors
    return records


def decode_parts(parts: Mapping[str, bytes], device: torch.device) -> dict[str, State]:
    head, columns = unpack(parts["head"], device)
    if head["format"] != FORMAT:
        raise ValueError(f"its format is {head['format']}, and this release reads {FORMAT}")
    rows = [parts[f"row/{row}"] for row in range(len(head["ids"]))]
    state = {"head": (head, columns | split_rows(rows, head["row_layout"], device))}
    for part, content in parts.items():
        if not part.startswith(("head", "row/", "weights/", "unused-weights/")):
            state[part] = unpack(content, device)
        if prefix := _name_weights(part):
            for name in (each for each in parts if each.startswith(prefix)):
                state[part][1][name.removeprefix(prefix)] = unpack(parts[name], _CPU)[1]["value"]
    return state
