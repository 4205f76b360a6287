"""Small pictures of a bank's images, for the web page. They are never stored."""

import io

from PIL import Image
from torchvision.transforms.functional import to_pil_image

from acclimate.bank import Bank
from acclimate.engines.encoder import Encoded

_SIDE = 128


class Thumbnails:
    def __init__(self) -> None:
        self.jpegs: dict[str, bytes] = {}
        self.size = 0

    def add(self, batch: Encoded, bank: Bank) -> None:
        for id_, crop in zip(batch.ids, batch.crops, strict=True):
            if id_ not in self.jpegs:
                picture: Image.Image = to_pil_image(crop.cpu())
                picture.thumbnail((_SIDE, _SIDE))
                picture.save(jpeg := io.BytesIO(), "JPEG")
                self.jpegs[id_] = jpeg.getvalue()
        self.jpegs = {id_: self.jpegs[id_] for id_ in bank.ids if id_ in self.jpegs}
        self.size = sum(map(len, self.jpegs.values()))
