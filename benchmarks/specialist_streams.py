"""Streams of parts, cells, solar cells, aerial tiles and digits. See docs/benchmarks.md."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.features import ImageSet
from benchmarks.specialist_sources import ARCHITECTURES, PAIRS, TRAINING_SETS
from benchmarks.streams import Case, Order, first, in_turn, mostly

STEEL, BLOOD = ImageSet("steel/neu"), ImageSet("blood/barcelona")
SOLAR, AERIAL = ImageSet("solar/mono"), ImageSet("aerial/scale1")
OWN = [STEEL, BLOOD, SOLAR, AERIAL, ImageSet("digits/mnist")]
NINE = [
    replace(STEEL, corruption="dim"),
    replace(STEEL, corruption="defocus"),
    replace(BLOOD, corruption="cast"),
    ImageSet("blood/bccd"),
    ImageSet("blood/jiangxi"),
    ImageSet("solar/poly"),
    ImageSet("aerial/scale2", "haze"),
    ImageSet("aerial/scale4"),
    ImageSet("digits/usps"),
]
TWO_CLASS = [
    *(replace(SOLAR, corruption=fault) for fault in ("dim", "defocus", "haze")),
    *(
        replace(images, corruption=fault, classes=PAIRS[images.trade])
        for images, faults in [
            (STEEL, ("none", "dim", "defocus")),
            (BLOOD, ("none", "cast", "haze")),
            (AERIAL, ("none", "cast", "haze")),
        ]
        for fault in faults
    ),
]
SET_ASIDE = [
    replace(STEEL, corruption="haze"),
    replace(BLOOD, corruption="dim"),
    replace(BLOOD, corruption="defocus"),
    ImageSet("blood/cellavision"),
    ImageSet("aerial/scale2", "cast"),
    ImageSet("aerial/scale2", "defocus"),
    ImageSet("digits/mnist", "haze"),
]
"""Shifts that played no part in the design, or in any fit."""
_CLASSES = {"steel": 6, "blood": 4, "solar": 2, "aerial": 7, "digits": 10}


def _case(group: str, images: ImageSet, architecture: str, *details: Order | str) -> Case:
    model = f"{images.trade}-{architecture}{'-pair' if images.classes else ''}"
    return Case(group, model, [images], *details)  # type: ignore[arg-type]


def shuffled_cases(architecture: str = "resnet") -> Iterator[Case]:
    yield from (_case("nine shifted", images, architecture) for images in NINE)
    yield from (_case("five own", images, architecture) for images in OWN)


def first_cases() -> Iterator[Case]:
    return (_case("first 64 of the nine", images, "resnet", first(64)) for images in NINE)


def mild_cases() -> Iterator[Case]:
    """A biased model, under a shift that an unbiased one would hardly notice."""
    for images in (replace(STEEL, corruption="dim"), ImageSet("aerial/scale2"), NINE[-1]):
        yield Case("biased, mild shift", f"{images.trade}-resnet-biased", [images])


def two_class_cases() -> Iterator[Case]:
    for images in TWO_CLASS:
        group = "two-class own" if images.corruption == "none" else "two-class shifted"
        yield _case(group, images, "resnet")


def set_aside_cases() -> Iterator[Case]:
    return (_case("set aside", images, "resnet") for images in SET_ASIDE)


def changing_cases() -> Iterator[Case]:
    """A stream that starts in the model's own domain. Only what follows is scored."""
    own = {images.trade: images for images in OWN}
    for images in NINE:
        case = _case("nine, after a clean start", images, "resnet")
        if images.folder == own[images.trade].folder:
            # The same picture, clean, would give its answer away.
            start = ImageSet(TRAINING_SETS[images.trade])
        else:
            start = own[images.trade]
        yield replace(case, sets=[start, images], unscored_sets=1)


def skewed_cases(architecture: str = "resnet", sets: Sequence[ImageSet] = ()) -> Iterator[Case]:
    for images in sets or [*NINE, *OWN, *(TWO_CLASS if architecture == "resnet" else ())]:
        count = len(images.classes) or _CLASSES[images.trade]
        orders = [("class after class", in_turn("sorted"), "")]
        for rank in range(0, count, 2 if count > 7 else 1):
            orders.append(("one class", mostly([rank]), f"class {rank}"))
            orders.append(("90% of one", mostly([rank], 0.9), f"class {rank}"))
            if count == 2:
                orders.append(("97 to 3", mostly([rank], 0.97), f"class {rank}"))
            elif rank % 2 == 0:
                pair = [rank, (rank + 3) % count]
                orders.append(("two classes", mostly(pair), f"classes {pair}"))
        for group, order, variant in orders:
            yield _case(group, images, architecture, order, variant)


def all_cases() -> Iterator[Case]:
    for architecture in ARCHITECTURES:
        yield from (*shuffled_cases(architecture), *skewed_cases(architecture))
    yield from (*first_cases(), *two_class_cases(), *changing_cases(), *mild_cases())
    yield from (*set_aside_cases(), *skewed_cases(sets=SET_ASIDE))
