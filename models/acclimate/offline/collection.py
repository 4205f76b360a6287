"""The images to adapt on: their paths and generic features. Pixels stay on disk."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from acclimate.bank import OF_NO_CLASS, UNLABELLED
from acclimate.engines.encoder import join_features
from acclimate.engines.runner import PreparedImage, Runner
from acclimate.errors import ImageError
from acclimate.imaging import decode_image
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.imaging.samples import Decoding
from acclimate.offline.workspace import Workspace

_FILES_A_PART = 256


@dataclass(frozen=True)
class Collection:
    paths: Sequence[Path]
    generic_features: Tensor
    labels: Tensor
    """[images]: the class that a user has given, or UNLABELLED."""
    decoding: Decoding = field(default_factory=Decoding)

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def scan(
        cls,
        paths: Sequence[Path],
        extractors: Runner,
        workspace: Workspace,
        labels: Mapping[str, int],
        progress: Callable[[int], object],
    ) -> tuple[Self, list[str]]:
        """Also returns each file that cannot be read, with why. A repeated image counts once.

        `labels` are by image id. An image that is labelled as of no class is left out.
        """
        found: dict[str, tuple[Path, Tensor]] = {}
        unreadable = []
        for start in range(0, len(paths), _FILES_A_PART):
            part, name = paths[start : start + _FILES_A_PART], f"scan-{start}"
            if name not in workspace:
                workspace.save(name, *_scan_part(part, extractors))
            tensors, notes = workspace.load(name)
            for path, (id_, reason) in zip(part, json.loads(notes["files"]), strict=True):
                if id_:
                    found[id_] = path, tensors[id_]
                else:
                    unreadable.append(reason)
            progress(len(part))
        # In the order of their content, so that no name of a file or folder has a say.
        ids = [id_ for id_ in sorted(found) if labels.get(id_) != OF_NO_CLASS]
        features = torch.stack([found[id_][1] for id_ in ids]) if ids else torch.empty(0)
        given = torch.tensor([labels.get(id_, UNLABELLED) for id_ in ids], dtype=torch.long)
        return cls([found[id_][0] for id_ in ids], features, given, extractors.decoding), unreadable

    def read(self, batches: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Tensor]:
        """Each batch of positions to uint8 crops. The next batch is read while one is used."""

        def crop(position: int) -> Tensor:
            path = self.paths[position]
            try:
                picture = decode_image(path, self.decoding, min_side=preprocessing.decoded_side)
                return preprocessing.crop(picture)
            except ImageError as error:
                raise ImageError(f"{path} changed while adapting: {error}.") from error

        with ThreadPoolExecutor(torch.get_num_threads()) as readers:
            ahead = None
            for batch in batches:
                current, ahead = ahead, readers.map(crop, batch.tolist())
                if current:
                    yield torch.stack(list(current))
            if ahead:
                yield torch.stack(list(ahead))


def _scan_part(
    paths: Sequence[Path], extractors: Runner
) -> tuple[dict[str, Tensor], dict[str, str]]:
    results = extractors.try_prepare_all(list(paths))
    images = [each for each in results if isinstance(each, PreparedImage)]
    features = torch.empty(0)
    if images:
        features = join_features([each for (each,) in extractors.run(images)[1]])
    files = [(each.id, "") if isinstance(each, PreparedImage) else ("", each) for each in results]
    rows = {image.id: row.clone() for image, row in zip(images, features, strict=True)}
    return rows, {"files": json.dumps(files)}
