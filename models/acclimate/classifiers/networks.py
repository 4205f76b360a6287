"""Gives every kind of classifier one output: its class scores, and the features behind them."""

import copy
from typing import Any

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from acclimate.errors import ModelError, SettingError


def copy_to_device[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """A frozen copy, with its convolutions laid out channels last."""
    copied = copy.deepcopy(network).requires_grad_(False).to(device)
    for layer in copied.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return copied


class TimmClassifier(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        unpooled = self.model.forward_features(images)
        features = self.model.forward_head(unpooled, pre_logits=True)
        return self.model.forward_head(unpooled), features.flatten(1)

    def heads(self) -> list[nn.Module]:
        """The layer that turns features into logits. A distilled model averages two."""
        found = self.model.get_classifier()
        return list(found) if isinstance(found, tuple) else [found]


class PlainClassifier(nn.Module):
    """Any module. Its features are the input of the last linear layer to run, or its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._head_input: Tensor | None = None
        self._heads: list[nn.Module] = []
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(self._keep_head_input)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images)
        if isinstance(logits, Tensor) and logits.ndim < 2 and logits.numel() == len(images):
            logits = logits.reshape(-1, 1)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            raise ModelError("The module must return one tensor of shape (batch, classes).")
        features, self._head_input = self._head_input, None
        if features is None or len(features) != len(logits):
            features, self._heads = logits, []
        return logits, features.flatten(1)

    def heads(self) -> list[nn.Module]:
        if not self._heads:
            raise SettingError("The module does not end in a linear layer, which pSTarC needs.")
        return self._heads

    def _keep_head_input(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._head_input, self._heads = inputs[0], [layer]


type Classifier = TimmClassifier | PlainClassifier


class Backbone(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        if _reads_class_token_alone(model):
            # The last block's work on the other tokens, a sixteenth of a ViT-S, is never read.
            last = model.blocks[-1]
            for layer in (last.attn.proj, last.norm2):
                layer.register_forward_pre_hook(_keep_class_token)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.model(images).flatten(1),)


def _reads_class_token_alone(model: Any) -> bool:
    is_plain_vit = type(model) is VisionTransformer and type(model.blocks[-1]) is Block
    return is_plain_vit and model.global_pool == "token"


def _keep_class_token(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]
