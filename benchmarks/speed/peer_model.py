"""The two-model job, with the paper's vote, as a user of another server would write it.

It shares no code with acclimate, on purpose.
"""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

VARIANT = os.environ.get("PEER_VARIANT", "")
"""compiled or openvino."""
_FOLDER = Path(os.environ.get("PEER_FOLDER", ""))
_BANK_ROWS, _GENERIC_SIDE = 2048, 224


def _create(role: str, *, pretrained: bool) -> Any:
    name = os.environ[f"PEER_{role}"]
    shape = {"img_size": _GENERIC_SIDE, "num_classes": 0} if role == "GENERIC" else {}
    address = f"local-dir:{name}" if os.sep in name else name
    return timm.create_model(address, pretrained=pretrained, **shape).eval()  # type: ignore[arg-type]


class Decoder:
    def __init__(self) -> None:
        with torch.device("meta"):
            config = timm.data.resolve_model_data_config(_create("MODEL", pretrained=False))
        # One crop serves both models, which saves the peer a resize that acclimate makes.
        self._crop = timm.data.create_transform(**config, normalize=False)

    def __call__(self, files: list[bytes]) -> Tensor:
        images = [Image.open(io.BytesIO(file)) for file in files]
        for image in images:
            image.draft("RGB", (448, 448))
        return torch.stack([self._crop(image.convert("RGB")) for image in images])


class _Source(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.model.forward_head(self.model.forward_features(images), pre_logits=True)
        return [self.model.get_classifier()(features).float().softmax(1), normalize(features)]


class _Generic(_Source):
    def forward(self, images: Tensor) -> list[Tensor]:
        if images.shape[-1] != _GENERIC_SIDE:
            images = interpolate(images, _GENERIC_SIDE, mode="bilinear")
        return [normalize(self.model(images))]


class Models:
    def __init__(self) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        has_bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
        self._dtype = torch.bfloat16 if has_bf16 and VARIANT == "compiled" else torch.float32
        self._layout = torch.channels_last if VARIANT == "compiled" else torch.contiguous_format
        source, generic = (
            _create(role, pretrained=True).to(self._device, self._dtype, memory_format=self._layout)
            for role in ("MODEL", "GENERIC")
        )
        self._source, self._generic, config = (
            _Source(source),
            _Generic(generic),
            source.pretrained_cfg,
        )
        self._mean, self._std = 255 * torch.tensor([config["mean"], config["std"]])[..., None, None]
        self._mean, self._std = self._mean.to(self._device), self._std.to(self._device)
        self._forward: Callable[[Tensor], list[Tensor]]
        if VARIANT == "compiled":
            self._forward = torch.compile(self._run, dynamic=self._device.type == "cuda")
        else:
            from benchmarks.speed.peer_openvino import Int8Models

            files = [path.read_bytes() for path in _FOLDER.glob("*.jpg")]
            samples = self._normalise(Decoder()(files))
            networks = {"source": self._source, "generic": self._generic}
            self._forward = Int8Models(networks, samples, _FOLDER)
        self._banks: dict[str, list[Tensor]] = {}
        self._written: dict[str, int] = {}
        for size in (8, 1):
            self([("warm-up", torch.zeros(size, *config["input_size"], dtype=torch.uint8))])

    @torch.inference_mode()
    def __call__(self, requests: list[tuple[str, Tensor]]) -> list[Any]:
        """Each request is a stream's name and its crops."""
        images = self._normalise(torch.cat([crops for _, crops in requests]))
        passes = [self._forward(part) for part in images.split(self._plan_passes(len(images)))]
        sizes = [len(crops) for _, crops in requests]
        outputs = (torch.cat(each).float().split(sizes) for each in zip(*passes, strict=True))
        replies = []
        for (stream, _), *own in zip(requests, *outputs, strict=True):
            top = self._vote(stream, own).topk(min(5, own[0].shape[1]))
            replies.append({"classes": top.indices.tolist(), "confidences": top.values.tolist()})
        return replies

    def _normalise(self, crops: Tensor) -> Tensor:
        images: Tensor = ((crops.to(self._device) - self._mean) / self._std).to(self._dtype)
        return images.clone(memory_format=self._layout)

    def _plan_passes(self, images: int) -> list[int]:
        """On a CPU, passes of eight are faster than larger ones, and each shape is compiled."""
        if VARIANT != "compiled" or self._device.type == "cuda":
            return [images]
        whole, rest = divmod(images, 8)
        return [8] * whole + [1] * rest

    def _run(self, images: Tensor) -> list[Tensor]:
        return [*self._source(images), *self._generic(images)]

    def _vote(self, stream: str, outputs: list[Tensor]) -> Tensor:
        if stream not in self._banks:
            self._banks[stream] = [
                each.new_ones(_BANK_ROWS, each.shape[1]) / 99 for each in outputs
            ]
            self._written[stream] = 0
        slots = (self._written[stream] + torch.arange(len(outputs[0]))) % _BANK_ROWS
        self._written[stream] += len(slots)
        for column, new in zip(self._banks[stream], outputs, strict=True):
            column[slots] = new
        probabilities, *features = (each[: self._written[stream]] for each in self._banks[stream])
        by_source, by_generic = (
            (new @ rows.T).topk(min(100, len(rows))).indices
            for new, rows in zip(outputs[1:], features, strict=True)
        )
        shared = (by_generic[:, :, None] == by_source[:, None]).any(2)
        order = torch.cat([~shared, torch.zeros_like(shared)], 1).byte().argsort(stable=True)
        return probabilities[torch.cat([by_generic, by_source], 1).gather(1, order[:, :10])].mean(1)
