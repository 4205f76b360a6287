"""Streams of parts, cells, solar cells, aerial tiles and digits. See docs/benchmarks.md."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.features import ImageSet
from benchmarks.specialist_sources import PAIRS
from benchmarks.streams import Case, Order, in_turn, mostly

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
_CLASSES = {"steel": 6, "blood": 4, "solar": 2, "aerial": 7, "digits": 10}


def _case(group: str, images: ImageSet, architecture: str, *details: Order | str) -> Case:
    model = f"{images.trade}-{architecture}{'-pair' if images.classes else ''}"
    return Case(group, model, [images], *details)  # type: ignore[arg-type]


def shuffled_cases(architecture: str = "resnet") -> Iterator[Case]:
    yield from (_case("nine shifted", images, architecture) for images in NINE)
    yield from (_case("five own", images, architecture) for images in OWN)


def two_class_cases() -> Iterator[Case]:
    for images in TWO_CLASS:
        group = "two-class own" if images.corruption == "none" else "two-class shifted"
        yield _case(group, images, "resnet")


def skewed_cases(architecture: str = "resnet") -> Iterator[Case]:
    for images in [*NINE, *OWN, *(TWO_CLASS if architecture == "resnet" else ())]:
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
