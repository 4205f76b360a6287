"""A stream as named parts of bytes, of which only those that changed are written again.

docs/state.md describes the format. It holds no pickle and no pixels.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from acclimate.errors import StateError, first_line
from acclimate.guard import Record
from acclimate.learning import CreateLearner, LearningSettings
from acclimate.search import Search
from acclimate.signals.recent_answers import measure_accuracy
from acclimate.stream import Stream

FORMAT = 1

Changes = dict[str, bytes | None]
"""New contents, by part. None removes the part."""

_DTYPES = {"float32": torch.float32, "float16": torch.float16}


class Journal:
    """Knows what a store has been given of one stream. Use it under the stream's lock."""

    def __init__(self, stream: Stream) -> None:
        """For a store that has nothing of it yet."""
        self.stream = stream
        self._layout: list[list[Any]] = []
        self._stamps: dict[str, Any] = {}
        """For each method and the learner, the notes that its stored state had."""
        self._learner_parts: set[str] = set()
        self._learning = stream.learning
        self._looked_at = 0

    @property
    def unsaved_steps(self) -> int:
        learning = self.stream.learning
        saved = self._stamps.get("learner", {"steps": 0})["steps"]
        return learning.steps - saved if learning and learning is self._learning else 0

    @property
    def has_unsaved_bulk(self) -> bool:
        methods = self._save_methods().items()
        return self.unsaved_steps > 0 or any(self._stamps.get(p) != s[0] for p, s in methods)

    def collect(self, *, bulk: bool) -> Changes:
        """What has changed since the last call. Without `bulk`, the large and rarely needed parts
        are left for later: the methods' fits, and the learner's weights.
        """
        changes = self._collect_rows() | self._collect_removed() | self._collect_monitor()
        changes["head"] = self._encode_head()
        if bulk:
            changes |= self._collect_methods() | self._collect_learner()
        return changes

    @classmethod
    def restore(
        cls,
        name: str,
        parts: Mapping[str, bytes],
        *,
        search: Search,
        create_learner: CreateLearner,
        device: torch.device,
        class_names: Sequence[str] = (),
    ) -> Self:
        try:
            head, columns = _unpack(parts["head"], device)
            if head["format"] != FORMAT:
                raise ValueError(f"its format is {head['format']}, and this release reads {FORMAT}")
            stream = Stream(
                name,
                method=head["method"],
                bank_capacity=head["capacity"],
                search=search,
                class_names=class_names,
            )
            stream.use_learner(LearningSettings(**head["learning"]), create_learner)
            journal = cls(stream)
            advantages = columns.pop("advantages", None)
            journal._restore_bank(head, columns, parts, device)
            journal._restore_findings(parts, device)
            journal._restore_learner(head, advantages, parts, device)
        except (KeyError, ValueError, TypeError, safetensors.SafetensorError) as error:
            raise StateError(
                f"The stored stream {name!r} cannot be read ({first_line(error)})."
            ) from error
        return journal

    def _collect_rows(self) -> Changes:
        bank = self.stream.bank
        wide = {name: column for name, column in bank.columns.items() if column.ndim == 2}
        layout = [[n, str(c.dtype).removeprefix("torch."), c.shape[1]] for n, c in wide.items()]
        rows = sorted(bank.written_rows if layout == self._layout else range(len(bank)))
        self._layout = layout
        bank.written_rows.clear()
        if not rows:
            return {}
        joined = torch.cat([column[rows].view(torch.uint8) for column in wide.values()], dim=1)
        contents = joined.cpu().numpy()
        return {f"row/{row}": _seal(contents[at].tobytes()) for at, row in enumerate(rows)}

    def _encode_head(self) -> bytes:
        stream, bank, learning = self.stream, self.stream.bank, self.stream.learning
        notes = {
            "format": FORMAT,
            "method": stream.method,
            "learning": asdict(stream.settings),
            "chosen": sorted(stream.chosen),
            "shadow": stream.shadow,
            "images": stream.images,
            "changed": stream.changed,
            "capacity": bank.capacity,
            "clock": bank.clock,
            "label_revision": bank.label_revision,
            "ids": bank.ids,
            "row_layout": self._layout,
        }
        tensors = {name: c[: len(bank)] for name, c in bank.columns.items() if c.ndim == 1}
        if learning:
            notes |= {"steps": learning.steps, "rollbacks": learning.rollbacks}
            tensors["advantages"] = learning.record.advantages
        return _pack(notes, tensors)

    def _save_methods(self) -> dict[str, tuple[dict[str, Any], dict[str, Tensor]]]:
        states = {
            f"{'learned-method' if learned else 'method'}/{name}": method.save()
            for (name, learned), method in self.stream.methods.items()
        }
        return {part: state for part, state in states.items() if state[0]}

    def _collect_removed(self) -> Changes:
        kept = set(self._save_methods())
        removed: set[str] = set()
        if self.stream.learning is self._learning:
            kept.add("learner")
        else:
            removed, self._learner_parts = self._learner_parts, set()
            self._learning = self.stream.learning
        removed |= self._stamps.keys() - kept
        self._stamps = {part: stamp for part, stamp in self._stamps.items() if part in kept}
        return dict.fromkeys(removed)

    def _collect_methods(self) -> Changes:
        changes: Changes = {}
        for part, (notes, tensors) in self._save_methods().items():
            if self._stamps.get(part) != notes:
                changes[part], self._stamps[part] = _pack(notes, tensors), notes
        return changes

    def _collect_learner(self) -> Changes:
        learning = self.stream.learning
        if not (learning and self.unsaved_steps):
            return {}
        # A part for each tensor, since stores limit the size of a value.
        changes: Changes = {
            f"weights/{name}": _pack({}, {"value": tensor})
            for name, tensor in learning.learner.tensors().items()
        }
        self._learner_parts = set(changes)
        notes = {"steps": learning.steps, "last_step_harmed": learning.last_step_harmed}
        changes["learner"], self._stamps["learner"] = _pack(notes, {}), notes
        return changes

    def _collect_monitor(self) -> Changes:
        monitor = self.stream.monitor
        if monitor.looked_at == self._looked_at:
            return {}
        self._looked_at = monitor.looked_at
        return {"monitor": _pack(*monitor.save())}

    def _restore_bank(
        self,
        head: dict[str, Any],
        columns: dict[str, Tensor],
        parts: Mapping[str, bytes],
        device: torch.device,
    ) -> None:
        stream, bank, self._layout = self.stream, self.stream.bank, head["row_layout"]
        stream.images, stream.changed = head["images"], head["changed"]
        stream.chosen, stream.shadow = frozenset(head["chosen"]), head.get("shadow")
        rows = [_unseal(parts[f"row/{row}"]) for row in range(len(head["ids"]))]
        bank.restore(head["ids"], columns | _split_rows(rows, self._layout, device))
        bank.clock, bank.label_revision = head["clock"], head["label_revision"]
        stream.measured_accuracy = measure_accuracy(bank)

    def _restore_findings(self, parts: Mapping[str, bytes], device: torch.device) -> None:
        stream = self.stream
        for part, content in parts.items():
            kind, _, method = part.partition("/")
            if kind in ("method", "learned-method"):
                notes, tensors = _unpack(content, device)
                stream.find_method(method, learned=kind != "method").load(notes, tensors)
                self._stamps[part] = notes
            elif kind == "monitor":
                stream.monitor.load(*_unpack(content, device), stream.method)
                self._looked_at = stream.monitor.looked_at

    def _restore_learner(
        self,
        head: dict[str, Any],
        advantages: Tensor | None,
        parts: Mapping[str, bytes],
        device: torch.device,
    ) -> None:
        if not (learning := self.stream.learning):
            return
        if "learner" in parts:
            notes = self._stamps["learner"] = _unpack(parts["learner"], device)[0]
            learning.steps, learning.last_step_harmed = notes["steps"], notes["last_step_harmed"]
            for part, tensor in learning.learner.tensors().items():
                tensor.copy_(_unpack(parts[f"weights/{part}"], device)[1]["value"])
                self._learner_parts.add(f"weights/{part}")
        learning.rollbacks = head["rollbacks"]
        # After a crash the weights can be older than the record, which then says nothing.
        learning.record = Record(advantages if learning.steps == head["steps"] else None)


def _split_rows(
    rows: list[memoryview], layout: list[list[Any]], device: torch.device
) -> dict[str, Tensor]:
    if not rows:
        return {}
    joined = torch.from_numpy(np.stack([np.frombuffer(row, np.uint8) for row in rows]))
    pieces = joined.split([_DTYPES[dtype].itemsize * width for _, dtype, width in layout], dim=1)
    return {
        name: piece.flatten().clone().view(_DTYPES[dtype]).view(len(rows), width).to(device)
        for (name, dtype, width), piece in zip(layout, pieces, strict=True)
    }


def _pack(notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    content = safetensors.torch.save({name: each.contiguous() for name, each in tensors.items()})
    return _seal(json.dumps(notes).encode() + b"\n" + content)


def _unpack(part: bytes, device: torch.device) -> tuple[dict[str, Any], dict[str, Tensor]]:
    notes, _, content = bytes(_unseal(part)).partition(b"\n")
    tensors = safetensors.torch.load(content)
    return json.loads(notes), {name: each.to(device, copy=True) for name, each in tensors.items()}


def _seal(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) + content


def _unseal(part: bytes) -> memoryview:
    content = memoryview(part)[4:]
    if zlib.crc32(content).to_bytes(4) != part[:4]:
        raise ValueError("a checksum does not match")
    return content
