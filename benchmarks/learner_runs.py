"""Plays a stream with a learner and the method `source`, and keeps the scores on disk."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache

import torch

from acclimate.engines.devices import choose_device, has_bf16
from acclimate.learners import find_learner
from acclimate.learners.trainer import Trainer
from acclimate.options import GENERIC, StreamSettings
from benchmarks.features import FeatureCache
from benchmarks.harness import load_model, new_stream
from benchmarks.renormalising import find_renormaliser
from benchmarks.scoring import Score, score
from benchmarks.streams import Case

_load_model = cache(load_model)


@dataclass(frozen=True)
class Outcome:
    without: Score
    learned: Score
    steps: int
    rollbacks: int


@dataclass(frozen=True)
class LearnerRun:
    case: Case
    learner: str
    guard: bool = False
    step_images: int = StreamSettings.step_images
    """Also the images in a request."""

    def outcome(self, features: FeatureCache) -> Outcome:
        name = " ".join(map(str, (self.case.name, self.learner, self.guard, self.step_images)))
        path = features.folder.parent / "learners" / f"{name.replace('/', '-')[-200:]}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(asdict(self._play(features))))
        stored = json.loads(path.read_text())
        return Outcome(**stored | {key: Score(**stored[key]) for key in ("without", "learned")})

    @torch.no_grad()
    def _play(self, features: FeatureCache) -> Outcome:
        images, truth, scored = self.case.build(features, [GENERIC], seed=0)
        source, device = _load_model(features.locate(self.case.model)), choose_device("cpu")
        stream = new_stream(
            "source",
            self.case.bank_capacity,
            lambda name: find_learner(name)(Trainer(source, device, bf16=has_bf16(device))),
            renormaliser=find_renormaliser(features, self.case.model),
            learner=self.learner,
            guard=self.guard,
            step_images=self.step_images,
        )
        answers = []
        for positions in torch.arange(len(images)).split(self.step_images):
            batch = images.select(positions.tolist())
            crops = batch.crops or [
                source.preprocessing.crop(self.case.view(features, id_)) for id_ in batch.ids
            ]
            answers.append(stream.answer(replace(batch, crops=crops)).probabilities)
        without, learned = (
            score(each[scored], truth[scored])
            for each in (images.logits.softmax(1), torch.cat(answers))
        )
        return Outcome(without, learned, stream.describe().steps, stream.describe().rollbacks)
