"""Plays a stream with a learner, and keeps every method's score on disk."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache

import torch
from torch import Tensor

from acclimate.engines.devices import choose_device, has_bf16
from acclimate.learners import find_learner
from acclimate.learners.trainer import Trainer
from acclimate.options import GENERIC, StreamSettings
from benchmarks.features import FeatureCache
from benchmarks.harness import load_model, new_stream
from benchmarks.renormalising import find_renormaliser
from benchmarks.scoring import Score, score
from benchmarks.streams import Case

METHODS = ("source", "consensus")
_load_model = cache(load_model)


@dataclass(frozen=True)
class Outcome:
    without: dict[str, Score]
    """By method, as is `learned`."""
    learned: dict[str, Score]
    steps: int
    rollbacks: int
    share_in_use: float


@dataclass(frozen=True)
class LearnerRun:
    case: Case
    learner: str
    guard: bool = False
    step_images: int = StreamSettings.step_images
    request_images: int = 0
    """0 sends one step's images a request."""

    def outcome(self, features: FeatureCache) -> Outcome:
        settings = self.learner, self.guard, self.step_images, self.request_images
        name = " ".join(map(str, (self.case.name, *settings)))
        path = features.folder.parent / "learners" / f"{name.replace('/', '-')[-200:]}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(asdict(self._play(features))))
        stored = json.loads(path.read_text())
        for key in ("without", "learned"):
            stored[key] = {method: Score(**each) for method, each in stored[key].items()}
        return Outcome(**stored)

    @torch.no_grad()
    def _play(self, features: FeatureCache) -> Outcome:
        images, truth, scored = self.case.build(features, [GENERIC], seed=0)
        source, device = _load_model(features.locate(self.case.model)), choose_device("cpu")
        stream = new_stream(
            "consensus",
            self.case.bank_capacity,
            lambda name: find_learner(name)(Trainer(source, device, bf16=has_bf16(device))),
            renormaliser=find_renormaliser(features, self.case.model),
            learner=self.learner,
            guard=self.guard,
            step_images=self.step_images,
        )
        without, learned = ({name: list[Tensor]() for name in METHODS} for _ in range(2))
        in_use = 0
        for positions in torch.arange(len(images)).split(self.request_images or self.step_images):
            batch = images.select(positions.tolist())
            crops = batch.crops or [
                source.preprocessing.crop(self.case.view(features, id_)) for id_ in batch.ids
            ]
            stream.answer(replace(batch, crops=crops))
            # Training does not depend on the method, so one run serves them all.
            rows, is_used = stream.bank.find_rows(batch.ids), stream.describe().learner_in_use
            for name in METHODS:
                without[name].append(stream.find_method(name).predict(rows))
                learned[name].append(stream.find_method(name, learned=is_used).predict(rows))
            in_use += is_used * len(batch)

        def score_all(answers: dict[str, list[Tensor]]) -> dict[str, Score]:
            return {n: score(torch.cat(each)[scored], truth[scored]) for n, each in answers.items()}

        info = stream.describe()
        return Outcome(
            score_all(without), score_all(learned), info.steps, info.rollbacks, in_use / len(images)
        )
