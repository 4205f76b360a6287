"""Small pictures of a bank's images and the reference's, for the web page. None is stored."""

import io

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from acclimate.bank import Bank
from acclimate.bank.reference_loading import sample_evenly
from acclimate.classifiers.reference_files import ReferenceFiles
from acclimate.engines.encoder import Encoded, Encoder
from acclimate.engines.runner import PreparedImage

_SIDE = 224
_REFERENCE_IMAGES = 12


class Thumbnails:
    def __init__(self) -> None:
        self.jpegs: dict[str, bytes] = {}
        self.size = 0

    def add(self, batch: Encoded, bank: Bank) -> None:
        for id_, crop in zip(batch.ids, batch.crops, strict=True):
            if id_ not in self.jpegs:
                self.jpegs[id_] = _compress(crop)
        self.jpegs = {id_: self.jpegs[id_] for id_ in bank.ids if id_ in self.jpegs}
        self.size = sum(map(len, self.jpegs.values()))


class ReferenceThumbnails:
    """Of a few images. The classes take turns."""

    def __init__(self, files: ReferenceFiles | None, encoder: Encoder) -> None:
        self.jpegs: dict[str, bytes] = {}
        self.labels: dict[str, str] = {}
        if not files:
            return
        source, classes = encoder.source, files.class_indices(encoder.source.labels)
        for at in sample_evenly(classes, _REFERENCE_IMAGES):
            if isinstance(image := encoder.try_prepare(files.paths[at], exact=True), PreparedImage):
                crop = encoder.crop([image], {source.preprocessing})[source.preprocessing][0]
                self.jpegs[image.id] = _compress(crop)
                self.labels[image.id] = source.labels.names[classes[at]]


def _compress(crop: Tensor) -> bytes:
    picture: Image.Image = to_pil_image(crop.cpu())
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(jpeg := io.BytesIO(), "JPEG")
    return jpeg.getvalue()
