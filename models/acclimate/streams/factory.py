"""Makes streams on an adapter's settings: new ones, and those that come back from a store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from acclimate.bank.search import Search
from acclimate.engines.devices import plain_modes, trains_in_bf16
from acclimate.engines.encoder import Encoder
from acclimate.learners import Learner, find_learner
from acclimate.learners.online import LearningSettings
from acclimate.learners.trainer import Trainer
from acclimate.streams.journal import Journal
from acclimate.streams.stream import Stream


@dataclass(frozen=True)
class StreamFactory:
    encoder: Encoder
    search: Search
    method: str
    learning: LearningSettings
    bank_capacity: int

    def create(self, name: str) -> Stream:
        stream = self.create_bare(name, self.method, self.bank_capacity)
        self._apply_defaults(stream)
        return stream

    def restore(
        self, name: str, parts: Mapping[str, bytes], former_names: Mapping[int, str] | None = None
    ) -> Journal:
        device = self.encoder.device
        journal = Journal.restore(
            name, parts, self.create_bare, self.create_learner, device, former_names
        )
        self._apply_defaults(journal.stream)
        return journal

    def create_bare(self, name: str, method: str, capacity: int) -> Stream:
        """With no learner."""
        names = self.encoder.source.labels.names
        return Stream(
            name, method=method, bank_capacity=capacity, search=self.search, class_names=names
        )

    def create_learner(self, name: str) -> Learner:
        encoder = self.encoder
        bf16 = trains_in_bf16(encoder.device, encoder.precision)
        with plain_modes(encoder.device):
            return find_learner(name)(Trainer(encoder.source, encoder.device, bf16=bf16))

    def _apply_defaults(self, stream: Stream) -> None:
        """For all that was not chosen for the stream itself. What it has learned is never lost."""
        if "method" not in stream.chosen:
            stream.use_method(self.method)
        if not stream.learning:
            own = {name: getattr(stream.settings, name) for name in stream.chosen - {"method"}}
            stream.use_learner(replace(self.learning, **own), self.create_learner)
