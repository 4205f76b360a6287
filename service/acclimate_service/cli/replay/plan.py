"""Decides which images are sent, in what order, and how each is corrupted."""

import contextlib
import io
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, product
from pathlib import Path, PurePath

from PIL import Image

from acclimate import (
    Decoding,
    Folder,
    ImageError,
    Labels,
    SettingError,
    decode_image,
    encode_image,
    locate,
)
from acclimate.listing import SCORES_WANTED, scan_images
from acclimate.options import UNKNOWN, hide_password
from acclimate_service.cli import videos
from acclimate_service.cli.replay.corruptions import (
    LARGEST_SIDE,
    SEVERITY,
    check_corruptions,
    corrupt,
)
from acclimate_service.cli.replay.orders import arrange


@dataclass(frozen=True)
class Item:
    path: Path
    domain: str
    class_index: int | None
    corruption: str
    severity: int
    seed: int
    decoding: Decoding
    is_unknown: bool = False
    """Whether it is of none of the model's classes."""
    logits: Sequence[float] | None = field(default=None, compare=False)
    """An external model's."""

    def read(self) -> bytes:
        """The file as it is stored, or its corrupted pixels in a lossless format."""
        stored = encode_image(self.path)
        if self.corruption == "none" or self.severity == 0:
            return stored
        picture = decode_image(stored, self.decoding, min_side=2 * LARGEST_SIDE)
        encoded = io.BytesIO()
        corrupt(picture, self.corruption, self.severity, self.seed).save(encoded, "BMP")
        return encoded.getvalue()


@dataclass(frozen=True, kw_only=True)
class Scenario:
    sources: Sequence[str]
    order: str = "iid"
    corruptions: Sequence[str] = ()
    severity: int | None = None
    ramp: bool = False
    unlabelled: bool = False
    limit: int | None = None
    seed: int = 0
    unknown: str | None = None
    fps: float | None = None

    def scan(self, scratch: Path) -> list[Folder]:
        """Finds the images, and makes every check that needs no model. Frames go to `scratch`."""
        check_corruptions(self.corruptions)
        if (self.ramp or self.severity) and not self.corruptions:
            raise SettingError("--severity and --ramp need a corruption: add --corrupt noise.")
        folders = [
            self._save_frames(source, scratch / str(at))
            if videos.is_video(source)
            else scan_images(locate(source), unlabelled=self.unlabelled)
            for at, source in enumerate(self.sources)
        ]
        for folder in folders:
            if self.order == "rsut" and folder.class_names is None:
                raise SettingError(f"--order rsut needs class folders, and {folder.root} has none.")
        return (
            [self._add_unknown(each, self.unknown) for each in folders] if self.unknown else folders
        )

    def add_scores(self, folder: Folder, labels: Labels) -> Folder:
        """For an external model."""
        if self.corruptions or self.unknown:
            raise SettingError("An external model has no scores for --corrupt or --unknown.")
        scored = scan_images(folder.root, unlabelled=self.unlabelled, scores_of=labels)
        if not scored.logits:
            raise SettingError(f"The model is external, so {SCORES_WANTED}.")
        return scored

    def plan(self, folders: Sequence[Folder], labels: Labels, decoding: Decoding) -> list[Item]:
        rng = random.Random(self.seed)
        peak = self.severity or (5 if self.ramp else SEVERITY)
        domains = list(product(folders, self.corruptions or ["none"]))
        items = []
        for (folder, corruption), name in zip(domains, _name_domains(domains), strict=True):
            classes = _match_classes(folder, labels)
            positions = self._arrange(folder, rng)
            for step, at in enumerate(positions):
                severity = (peak + 1) * step // len(positions) if self.ramp else peak
                truth, seed = classes[at] if classes else None, rng.getrandbits(32)
                item = Item(folder.paths[at], name, truth, corruption, severity, seed, decoding)
                logits = folder.logits[at] if folder.logits else None
                items.append(
                    replace(item, is_unknown=bool(classes) and truth is None, logits=logits)
                )
        return items

    def reorder(self, items: Sequence[Item], number: int) -> list[Item]:
        """The same images, in another order of the same kind."""
        rng, reordered = random.Random(f"{self.seed} {number}"), []
        for _, group in groupby(items, lambda item: item.domain):
            domain = list(group)
            classes = list(dict.fromkeys(item.class_index for item in domain))
            keys = [classes.index(item.class_index) for item in domain]
            positions = arrange(keys, "sorted" if self.order == "sorted" else "iid", rng)
            # A ramp stays where it is.
            pairs = zip(positions, domain, strict=True)
            reordered += [replace(domain[at], severity=item.severity) for at, item in pairs]
        return reordered

    def _save_frames(self, source: str, scratch: Path) -> Folder:
        name = hide_password(source)
        if videos.is_live(source) and not self.limit:
            raise SettingError(f"{name} never ends: give --limit, the number of frames to take.")
        (folder := scratch / PurePath(name).name).mkdir(parents=True)
        try:
            with contextlib.closing(videos.read_frames(source, self.fps)) as frames:
                for number, pixels in islice(frames, self.limit):
                    Image.fromarray(pixels).save(folder / f"{number:08}.png", compress_level=1)
        except ImageError as error:
            raise ImageError(f"{name} {error}.") from None
        return scan_images(folder)

    @staticmethod
    def _add_unknown(folder: Folder, root: str) -> Folder:
        if folder.class_names is None:
            raise SettingError(f"--unknown needs class folders beside it: {folder.root} has none.")
        added = scan_images(locate(root), unlabelled=True)
        return Folder(
            folder.root,
            [*folder.paths, *added.paths],
            [*folder.class_names, *[UNKNOWN] * len(added.paths)],
            {**folder.skipped, **added.skipped},
        )

    def _arrange(self, folder: Folder, rng: random.Random) -> list[int]:
        # With no classes, `sorted` goes by file name, which is often the order of capture.
        keys = folder.class_names or [str(path) for path in folder.paths]
        positions = arrange([key.casefold() for key in keys], self.order, rng)
        if self.limit and self.limit < len(positions):
            return [positions[at] for at in sorted(rng.sample(range(len(positions)), self.limit))]
        return positions


def _match_classes(folder: Folder, labels: Labels) -> list[int | None]:
    """None for an image of no class. The list is empty for an unlabelled folder."""
    known = [name for name in set(folder.class_names or ()) if not labels.is_unknown(name)]
    indices = replace(folder, class_names=known).class_indices(labels) or []
    return list(map(dict(zip(known, indices, strict=True)).get, folder.class_names or ()))


def _name_domains(domains: Sequence[tuple[Folder, str]]) -> Iterator[str]:
    visits = Counter[str]()
    for folder, corruption in domains:
        name = folder.root.resolve().name + ("" if corruption == "none" else f"+{corruption}")
        visits[name] += 1
        yield name if visits[name] == 1 else f"{name} ({visits[name]})"
