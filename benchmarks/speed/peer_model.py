"""The two-model job, with the paper's vote, as a user of another server would write it.

It shares no code with acclimate, on purpose.
"""

import io
import os
from collections.abc import Callable
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

VARIANT = os.environ.get("PEER_VARIANT", "")
"""source (the first model alone, in fp32), fp32, bf16 or compiled."""
_BANK_ROWS = 2048


def _create(role: str, *, pretrained: bool) -> Any:
    name = os.environ[f"PEER_{role}"]
    shape = {"img_size": 224, "num_classes": 0} if role == "GENERIC" else {}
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
        if VARIANT in ("bf16", "compiled"):
            for image in images:
                image.draft("RGB", (448, 448))
        return torch.stack([self._crop(image.convert("RGB")) for image in images])


class Models:
    def __init__(self) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._is_tuned = VARIANT in ("bf16", "compiled")
        self._dtype = torch.bfloat16 if self._is_tuned else torch.float32
        self._layout = torch.channels_last if self._is_tuned else torch.contiguous_format
        self._source, self._generic = (
            _create(role, pretrained=True).to(self._device, self._dtype, memory_format=self._layout)
            for role in ("MODEL", "GENERIC")
        )
        config = self._source.pretrained_cfg
        self._mean, self._std = 255 * torch.tensor([config["mean"], config["std"]])[..., None, None]
        self._mean, self._std = self._mean.to(self._device), self._std.to(self._device)
        self._forward: Callable[[Tensor], list[Tensor]] = self._run
        if VARIANT == "compiled":
            self._forward = torch.compile(self._run, dynamic=self._device.type == "cuda")
        self._banks: dict[str, list[Tensor]] = {}
        self._written: dict[str, int] = {}
        for size in (8, 1):
            self([("warm-up", torch.zeros(size, *config["input_size"], dtype=torch.uint8))])

    @torch.inference_mode()
    def __call__(self, requests: list[tuple[str, Tensor]]) -> list[Any]:
        """Each request is a stream's name and its crops."""
        crops = torch.cat([crops for _, crops in requests]).to(self._device)
        images = ((crops - self._mean) / self._std).to(self._dtype)
        images = images.clone(memory_format=self._layout)
        passes = [self._forward(part) for part in images.split(self._plan_passes(len(images)))]
        sizes = [len(crops) for _, crops in requests]
        outputs = (torch.cat(each).float().split(sizes) for each in zip(*passes, strict=True))
        replies = []
        for (stream, _), *own in zip(requests, *outputs, strict=True):
            top = (own[0] if VARIANT == "source" else self._vote(stream, own)).topk(5)
            replies.append({"classes": top.indices.tolist(), "confidences": top.values.tolist()})
        return replies

    def _plan_passes(self, images: int) -> list[int]:
        """On a CPU, passes of eight are faster than larger ones, and each shape is compiled."""
        if not self._is_tuned or self._device.type == "cuda":
            return [images]
        whole, rest = divmod(images, 8)
        return [8] * whole + ([1] * rest if VARIANT == "compiled" else [rest] * bool(rest))

    def _run(self, images: Tensor) -> list[Tensor]:
        features = self._source.forward_head(self._source.forward_features(images), pre_logits=True)
        probabilities = self._source.get_classifier()(features).float().softmax(1)
        if VARIANT == "source":
            return [probabilities]
        return [probabilities, normalize(features), normalize(self._generic(images))]

    def _vote(self, stream: str, outputs: list[Tensor]) -> Tensor:
        if stream not in self._banks:
            self._banks[stream] = [
                each.new_ones(_BANK_ROWS, each.shape[1]) / 99 for each in outputs
            ]
            self._written[stream] = _BANK_ROWS if stream.startswith("full") else 0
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
