"""PNG. Pillow keeps only the top byte of 16-bit colour, so libpng reads those files."""

import io
import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import ChunkStream

from acclimate.imaging.image_file import ImageFile
from acclimate.imaging.samples import Array, Decoding, Samples

_SIGNATURE_BYTES, _CHECKSUM_BYTES = 8, 4
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_NOTES = (b"sBIT", b"eXIf")


class PngFile(ImageFile):
    def read_header(self) -> int:
        try:
            return super().read_header()
        except ValueError, SyntaxError:
            return self._open_without_text()

    @property
    def sample_bytes(self) -> int:  # type: ignore[override]
        is_deep = ";16" in str(self.image.tile[0].args)  # type: ignore[attr-defined]
        return 2 * len(self.image.getbands()) * self.pixels if is_deep else 0

    def load(self, decoding: Decoding) -> Image.Image:
        if self.sample_bytes:
            notes = {kind: body for kind, body, _ in self._list_chunks() if kind in _NOTES}
            if b"eXIf" in notes:
                # Pillow has read only those that come before the pixels.
                self.image.info["exif"] = bytes(notes[b"eXIf"])
            array, bits = (
                imagecodecs.png_decode(self.data),
                next(iter(notes.get(b"sBIT", ())), None),
            )
            return Samples.interleaved(array, self.image, significant_bits=bits).to_image(decoding)
        try:
            self.image.load()
        except ValueError:
            self._open_without_text()
        return self.image

    def _open_without_text(self) -> int:
        """Pillow refuses a file with over 1 MB of text, such as an editor's history in XMP, and
        one with a damaged chunk that the format calls optional.
        """
        kept = [
            whole
            for kind, _, whole in self._list_chunks()
            if kind not in _TEXT_CHUNKS and (kind[:1].isupper() or _is_intact(whole))
        ]
        self.data = b"".join([self.data[:_SIGNATURE_BYTES], *kept])
        return super().read_header()

    def _list_chunks(self) -> Iterator[tuple[bytes, memoryview, memoryview]]:
        """Each one's kind, its content, and the whole of it."""
        file, view, start = io.BytesIO(self.data), memoryview(self.data), _SIGNATURE_BYTES
        chunks, kind = ChunkStream(file), b""
        while kind != b"IEND" and file.seek(start) < len(view):
            kind, at, length = chunks.read()
            end = at + length + _CHECKSUM_BYTES
            yield kind, view[at : at + length], view[start:end]
            start = end


def _is_intact(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-_CHECKSUM_BYTES]) == int.from_bytes(chunk[-_CHECKSUM_BYTES:])


def encode_png(array: Array) -> bytes:
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(array, np.uint16), level=0))
