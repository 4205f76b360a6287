"""The benchmark's streams, by group. docs/benchmarks.md describes each group."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import torch
from PIL import Image
from torch import Tensor

from acclimate.bank.reference import Reference
from acclimate.engines.encoder import Encoded
from acclimate.engines.renormaliser import can_renormalise
from acclimate.options import BANK_CAPACITY, MODEL
from acclimate_service.cli.replay.orders import arrange
from benchmarks.features import FeatureCache, ImageSet
from benchmarks.specialist_sources import TRAINING_SETS

type Part = list[int]
"""Positions in a case's image sets, laid end to end."""
type Order = Callable[[Sequence[Part], list[int], random.Random], Part]
"""Each set's positions, and every image's class, to the positions in the order sent."""


def in_turn(order: str) -> Order:
    def lay_out(parts: Sequence[Part], truth: list[int], rng: random.Random) -> Part:
        return [p[at] for p in parts for at in arrange([truth[i] for i in p], order, rng)]

    return lay_out


shuffled = in_turn("iid")


def mixed(parts: Sequence[Part], truth: list[int], rng: random.Random) -> Part:
    return shuffled([[at for part in parts for at in part]], truth, rng)


def mostly(ranks: Sequence[int], share: float = 1.0) -> Order:
    """The classes of these ranks make up `share` of each set."""

    def lay_out(parts: Sequence[Part], truth: list[int], rng: random.Random) -> Part:
        chosen, kept = [sorted(set(truth))[rank] for rank in ranks], []
        for part in parts:
            main = [at for at in part if truth[at] in chosen]
            others = [at for at in part if truth[at] not in chosen]
            kept.append(main + rng.sample(others, round(len(main) * (1 - share) / share)))
        return shuffled(kept, truth, rng)

    return lay_out


def first(count: int) -> Order:
    return lambda parts, truth, rng: shuffled(parts, truth, rng)[:count]


def repeated(count: int, times: int) -> Order:
    return lambda parts, truth, rng: first(count)(parts, truth, rng) * times


def in_runs(length: int, *, by_class: bool) -> Order:
    """Runs of one class, or of neighbouring images of a set, in random order."""

    def lay_out(parts: Sequence[Part], truth: list[int], rng: random.Random) -> Part:
        (part,) = [in_turn("sorted")(parts, truth, rng)] if by_class else parts
        runs = [part[start : start + length] for start in range(0, len(part), length)]
        return [at for run in rng.sample(runs, len(runs)) for at in run]

    return lay_out


def alternating(period: int) -> Order:
    """The sets take turns. Where they hold the same pictures, each picture is sent only once."""

    def lay_out(parts: Sequence[Part], truth: list[int], rng: random.Random) -> Part:
        if len({len(part) for part in parts}) == 1:
            picks = enumerate(rng.sample(range(len(parts[0])), len(parts[0])))
            return [parts[step // period % len(parts)][at] for step, at in picks]
        queues = [rng.sample(part, len(part)) for part in parts]
        starts = range(0, min(map(len, queues)), period)
        return [at for start in starts for queue in queues for at in queue[start : start + period]]

    return lay_out


@dataclass(frozen=True)
class Case:
    group: str
    model: str
    sets: Sequence[ImageSet]
    order: Order = shuffled
    variant: str = ""
    unscored_sets: int = 0
    scored_last: int = 0
    """Scores only this many images at the end; 0 scores them all."""
    classes: Sequence[int] = ()
    """Cuts the model's outputs down to these."""
    bank_capacity: int = BANK_CAPACITY

    @property
    def name(self) -> str:
        sets = [f"{each.folder}+{each.corruption}".removesuffix("+none") for each in self.sets]
        return " ".join([self.group, self.model, ",".join(sets), self.variant]).strip()

    def view(self, features: FeatureCache, id_: str) -> Image.Image:
        """The picture behind an id of the stream."""
        key, _, position = id_.rpartition("/")
        return features.view(next(each for each in self.sets if each.key == key), int(position))

    def encode_reference(self, features: FeatureCache, generics: Sequence[str]) -> Reference:
        """The images that the model was trained on."""
        trade, classes = self.sets[0].trade, self.sets[0].classes
        folders = TRAINING_SETS | {"pacs": f"{self.model.replace('_', '/')}_train"}
        images = ImageSet(folders.get(trade, TRAIN.folder), classes=classes)
        encoded = features.encode(images, self.model, generics)
        return Reference(
            encoded.generic_features, encoded.logits, features.truth(images, self.model)
        )

    def build(
        self, features: FeatureCache, generics: Sequence[str], seed: int
    ) -> tuple[Encoded, Tensor, Tensor]:
        """The stream's images in order, their classes, and which of them are scored."""
        encoded = [features.encode(each, self.model, generics) for each in self.sets]
        truth = torch.cat([features.truth(each, self.model) for each in self.sets])
        parts = [p.tolist() for p in torch.arange(len(truth)).split([len(e) for e in encoded])]
        sent = self.order(parts, truth.tolist(), random.Random(seed))
        images = Encoded.join(encoded)
        if not self.classes and can_renormalise(features.load(self.model)):
            crops = [crop for each in self.sets for crop in features.crops(each, self.model)]
            images = replace(images, crops=crops)
        images = images.select(sent)
        truth = truth[sent]
        if self.classes:
            images = replace(images, logits=images.logits[:, self.classes])
            truth = torch.tensor([self.classes.index(index) for index in truth.tolist()])
        return images, truth, torch.tensor(sent) >= parts[self.unscored_sets][0]


MOBILENET = "mobilenetv3_large_100.ra_in1k"
VIT_B = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
VIT = "vit_small_patch16_224.augreg_in21k_ft_in1k"
PHOTO, ART, CARTOON, SKETCH = (
    ImageSet(f"pacs/{domain}") for domain in ("photo", "art_painting", "cartoon", "sketch")
)
VAL, TRAIN, FLICKR = map(ImageSet, ("imagenet20/val", "imagenet20/train", "flickr1k/photos"))
NOISY, BLURRED = (replace(VAL, corruption=name) for name in ("noise", "blur"))
BLURRED_VIEWS = replace(BLURRED, views=5, crop_by=0.15)
OWN_DOMAINS = [("pacs_photo", PHOTO), ("pacs_cartoon", CARTOON)]
PAIRS = [
    *product(["pacs_photo"], [ART, CARTOON, SKETCH]),
    *product(["pacs_cartoon"], [ART, PHOTO, SKETCH]),
]


def main_cases() -> Iterator[Case]:
    yield from (Case("pacs-same", model, [images]) for model, images in OWN_DOMAINS)
    for order, (model, images) in product(("iid", "rsut", "sorted"), PAIRS):
        yield Case(f"pacs-{order}", model, [images], in_turn(order))
    yield Case("pacs-drift", "pacs_photo", [PHOTO, ART, CARTOON, SKETCH], unscored_sets=1)
    yield from _imagenet_cases(MODEL)


def _imagenet_cases(model: str) -> Iterator[Case]:
    shifts = (NOISY, BLURRED)
    yield Case("imagenet-clean", model, [VAL])
    yield from (Case("imagenet-corrupt", model, [each]) for each in shifts)
    yield from (Case("imagenet-sorted", model, [each], in_turn("sorted")) for each in shifts)
    yield from (Case("imagenet-drift", model, [TRAIN, each], unscored_sets=1) for each in shifts)
    yield Case("flickr-clean", model, [FLICKR])
    yield Case("flickr-noise", model, [replace(FLICKR, corruption="noise")])


def stress_cases() -> Iterator[Case]:
    pacs = OWN_DOMAINS + PAIRS
    imagenet = list(product([MODEL], [VAL, NOISY, BLURRED]))
    for group, share in (("95%-one-class", 0.95), ("single-class", 1.0)):
        for (model, images), rank in [
            *product(pacs, range(7)),
            *product(imagenet, range(0, 20, 3)),
        ]:
            yield Case(group, model, [images], mostly([rank], share), f"class {rank}")
    for model, images, stride in (("pacs_photo", ART, 14), (MODEL, NOISY, 10)):
        frames = replace(images, stride=stride, views=10, crop_by=0.02)
        yield Case("near-duplicates", model, [frames], in_runs(10, by_class=False))
    for model, images in [*pacs, *imagenet, (MODEL, FLICKR)]:
        yield Case("five-times", model, [images], repeated(200, 5))
        yield Case("first-50", model, [images], first(50))
        yield Case("bursts", model, [images], in_runs(4, by_class=True))
    mixes = [
        ("pacs_photo", PHOTO, CARTOON),
        ("pacs_cartoon", CARTOON, SKETCH),
        (MODEL, VAL, BLURRED),
    ]
    for model, *sets in mixes:
        yield Case("comes-and-goes", model, sets, alternating(128))
        yield Case("interleaved", model, sets, alternating(1))
    yield Case("ten-banks", MODEL, [TRAIN, BLURRED_VIEWS], unscored_sets=1, bank_capacity=500)
    domains = [PHOTO, ART, CARTOON, SKETCH]
    yield Case("ten-banks", "pacs_photo", domains, unscored_sets=1, bank_capacity=360)
    for (model, images), pair in product(pacs, ([0, 4], [1, 2], [5, 6])):
        yield Case("two-class-model", model, [images], mostly(pair), f"{pair}", classes=pair)
    for model, name in product((MODEL, MOBILENET), ("noise", "blur")):
        head, tail = replace(VAL, corruption=name), replace(FLICKR, corruption=name)
        yield Case("thin-classes", model, [tail])
        yield Case("new-classes", model, [head, tail], unscored_sets=1)
        yield Case("long-tail", model, [head, tail], mixed)
    yield Case("new-classes", MODEL, [TRAIN, FLICKR], unscored_sets=1)
    yield Case("new-classes", MOBILENET, [NOISY, FLICKR], unscored_sets=1)


def held_out_cases() -> Iterator[Case]:
    """Models and corruptions on which no constant was chosen."""
    yield from (replace(case, group=f"vit {case.group}") for case in _imagenet_cases(VIT))
    kinds = ("contrast", "pixelate", "elastic_transform", "frost")
    sets = [
        *(ImageSet(VAL.folder, kind, 5) for kind in kinds),
        ImageSet(FLICKR.folder, "motion_blur", 4),
    ]
    for (prefix, model), images in product((("resnet", MODEL), ("vit", VIT)), sets):
        yield Case(f"{prefix} {images.corruption}", model, [images])
    for images in (
        ImageSet(VAL.folder, "fog", 5),
        ImageSet(FLICKR.folder, "jpeg_compression", 5),
    ):
        yield Case(f"vit-b {images.corruption}", VIT_B, [images])


def few_class_cases() -> Iterator[Case]:
    """For a stream that is told its classes."""
    for (model, images), ranks in product(PAIRS, ([5, 6], [0, 4], [1, 2, 3])):
        yield Case(f"pacs, {len(ranks)} classes", model, [images], mostly(ranks), f"{ranks}")


def memory_cases() -> Iterator[Case]:
    cold = Case("with no clean start", MODEL, [BLURRED_VIEWS], scored_last=500, bank_capacity=500)
    yield cold
    yield replace(cold, group="after clean images", sets=[TRAIN, BLURRED_VIEWS], unscored_sets=1)


@cache
def all_cases() -> dict[str, Case]:
    cases = [*main_cases(), *stress_cases(), *held_out_cases(), *memory_cases(), *few_class_cases()]
    return {case.name: case for case in cases}
