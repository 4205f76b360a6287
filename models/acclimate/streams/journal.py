"""A stream as named parts of bytes, of which only those that changed are written again.

docs/state.md describes the format. It holds no pickle and no pixels.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from acclimate.classifiers.labels import Labels
from acclimate.errors import StateError, first_line
from acclimate.learners.guard import Record
from acclimate.learners.online import CreateLearner, LearningSettings
from acclimate.signals.recent_answers import measure_accuracy
from acclimate.streams.records import pack, seal, split_rows, unpack, unseal
from acclimate.streams.stream import Stream

FORMAT = 1

Changes = dict[str, bytes | None]
"""New contents, by part. None removes the part."""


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
        create_stream: Callable[[str, str, int], Stream],
        create_learner: CreateLearner,
        device: torch.device,
        former_names: Mapping[int, str] | None = None,
    ) -> Self:
        """`create_stream` takes a name, a method and a bank's capacity. `former_names` are the
        classes' names for a stream that was stored without them.
        """
        try:
            head, columns = unpack(parts["head"], device)
            if head["format"] != FORMAT:
                raise ValueError(f"its format is {head['format']}, and this release reads {FORMAT}")
            stream = create_stream(name, head["method"], head["capacity"])
            stream.use_learner(LearningSettings(**head["learning"]), create_learner)
            journal = cls(stream)
            advantages = columns.pop("advantages", None)
            journal._restore_head(head, columns, parts, device)
            journal._restore_methods(parts, device)
            journal._restore_monitor(parts, device)
            journal._restore_learner(head, advantages, parts, device)
            journal._follow_names(head, former_names)
        except (LookupError, ValueError, TypeError, safetensors.SafetensorError) as error:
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
        return {f"row/{row}": seal(contents[at].tobytes()) for at, row in enumerate(rows)}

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
            "label_names": stream.name_labels(),
            "ids": bank.ids,
            "row_layout": self._layout,
        }
        tensors = {name: c[: len(bank)] for name, c in bank.columns.items() if c.ndim == 1}
        if learning:
            notes |= {"steps": learning.steps, "rollbacks": learning.rollbacks}
            tensors["advantages"] = learning.record.advantages
        return pack(notes, tensors)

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
                changes[part], self._stamps[part] = pack(notes, tensors), notes
        return changes

    def _collect_learner(self) -> Changes:
        learning = self.stream.learning
        if not (learning and self.unsaved_steps):
            return {}
        # A part for each tensor, since stores limit the size of a value.
        changes: Changes = {
            f"weights/{name}": pack({}, {"value": tensor})
            for name, tensor in learning.learner.tensors().items()
        }
        self._learner_parts = set(changes)
        notes = {"steps": learning.steps, "last_step_harmed": learning.last_step_harmed}
        changes["learner"], self._stamps["learner"] = pack(notes, {}), notes
        return changes

    def _collect_monitor(self) -> Changes:
        monitor = self.stream.monitor
        if monitor.looked_at == self._looked_at:
            return {}
        self._looked_at = monitor.looked_at
        return {"monitor": pack(*monitor.save())}

    def _restore_head(
        self,
        head: dict[str, Any],
        columns: dict[str, Tensor],
        parts: Mapping[str, bytes],
        device: torch.device,
    ) -> None:
        stream, bank, self._layout = self.stream, self.stream.bank, head["row_layout"]
        stream.images, stream.changed = head["images"], head["changed"]
        stream.chosen, stream.shadow = frozenset(head["chosen"]), head.get("shadow")
        rows = [unseal(parts[f"row/{row}"]) for row in range(len(head["ids"]))]
        bank.restore(head["ids"], columns | split_rows(rows, self._layout, device))
        bank.clock, bank.label_revision = head["clock"], head["label_revision"]
        stream.measured_accuracy = measure_accuracy(bank)

    def _follow_names(self, head: dict[str, Any], former_names: Mapping[int, str] | None) -> None:
        """Labels are stored as indices, and the user may since have reordered the names."""
        stream = self.stream
        if not (labelled := stream.name_labels()):
            return
        former = dict(enumerate(stream.class_names) if former_names is None else former_names)
        former |= {int(at): name for at, name in head.get("label_names", {}).items()}
        stream.move_labels(Labels(stream.class_names).follow(former, labelled))

    def _restore_methods(self, parts: Mapping[str, bytes], device: torch.device) -> None:
        stream = self.stream
        for part, content in parts.items():
            kind, _, method = part.partition("/")
            if kind in ("method", "learned-method"):
                notes, tensors = unpack(content, device)
                stream.find_method(method, learned=kind != "method").load(notes, tensors)
                self._stamps[part] = notes

    def _restore_monitor(self, parts: Mapping[str, bytes], device: torch.device) -> None:
        if "monitor" in parts:
            self.stream.monitor.load(*unpack(parts["monitor"], device), self.stream.method)
            self._looked_at = self.stream.monitor.looked_at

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
            notes = self._stamps["learner"] = unpack(parts["learner"], device)[0]
            learning.steps, learning.last_step_harmed = notes["steps"], notes["last_step_harmed"]
            for part, tensor in learning.learner.tensors().items():
                tensor.copy_(unpack(parts[f"weights/{part}"], device)[1]["value"])
                self._learner_parts.add(f"weights/{part}")
        learning.rollbacks = head["rollbacks"]
        # After a crash the weights can be older than the record, which then says nothing.
        learning.record = Record(advantages if learning.steps == head["steps"] else None)
