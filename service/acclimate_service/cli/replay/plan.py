"""Decides which images are sent, in what order, and how each is corrupted."""

import io
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from acclimate import (
    Decoding,
    Folder,
    Labels,
    SettingError,
    decode_image,
    encode_image,
    scan_folder,
)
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
    folders: Sequence[Path]
    order: str = "iid"
    corruptions: Sequence[str] = ()
    severity: int | None = None
    ramp: bool = False
    unlabelled: bool = False
    limit: int | None = None
    seed: int = 0

    def scan(self) -> list[Folder]:
        """Finds the images, and makes every check that needs no model."""
        check_corruptions(self.corruptions)
        if (self.ramp or self.severity) and not self.corruptions:
            raise SettingError("--severity and --ramp need a corruption: add --corrupt noise.")
        folders = [scan_folder(root, unlabelled=self.unlabelled) for root in self.folders]
        for folder in folders:
            if self.order == "rsut" and folder.class_names is None:
                raise SettingError(f"--order rsut needs class folders, and {folder.root} has none.")
        return folders

    def plan(self, folders: Sequence[Folder], labels: Labels, decoding: Decoding) -> list[Item]:
        rng = random.Random(self.seed)
        peak = self.severity or (5 if self.ramp else SEVERITY)
        domains = list(product(folders, self.corruptions or ["none"]))
        items = []
        for (folder, corruption), name in zip(domains, _name_domains(domains), strict=True):
            classes = folder.class_indices(labels)
            positions = self._arrange(folder, rng)
            for step, at in enumerate(positions):
                severity = (peak + 1) * step // len(positions) if self.ramp else peak
                truth = classes[at] if classes else None
                seed = rng.getrandbits(32)
                items.append(
                    Item(folder.paths[at], name, truth, corruption, severity, seed, decoding)
                )
        return items

    def _arrange(self, folder: Folder, rng: random.Random) -> list[int]:
        # With no classes, `sorted` goes by file name, which is often the order of capture.
        keys = folder.class_names or [str(path) for path in folder.paths]
        positions = arrange([key.casefold() for key in keys], self.order, rng)
        if self.limit and self.limit < len(positions):
            return [positions[at] for at in sorted(rng.sample(range(len(positions)), self.limit))]
        return positions


def _name_domains(domains: Sequence[tuple[Folder, str]]) -> Iterator[str]:
    visits = Counter[str]()
    for folder, corruption in domains:
        name = folder.root.resolve().name + ("" if corruption == "none" else f"+{corruption}")
        visits[name] += 1
        yield name if visits[name] == 1 else f"{name} ({visits[name]})"
