"""Fine-tunes a source model on one specialist set, as its owner would."""

import math
from pathlib import Path

import timm
import torch
from timm.models import save_for_hf
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from acclimate import Preprocessing, decode_image, scan_folder
from acclimate.engines.devices import choose_device, compute_in, has_bf16

TRAINING_SETS = {
    "steel": "steel/neu_train",
    "blood": "blood/barcelona_train",
    "solar": "solar/mono_train",
    "aerial": "aerial/scale1_train",
    "digits": "digits/mnist_train",
}
# For two-class models: of each set, two classes that are hard to tell apart.
PAIRS = {
    "steel": ("inclusion", "pitted_surface"),
    "blood": ("eosinophil", "neutrophil"),
    "aerial": ("field", "grass"),
}
# Each with the peak learning rate of its backbone.
ARCHITECTURES = {
    "resnet": ("resnet18.a1_in1k", 1e-3),
    "mobilenet": ("mobilenetv3_large_100.ra_in1k", 1e-3),
    "convnext": ("convnext_atto.d2_in1k", 2e-4),
}
_STEPS, _BATCH_SIZE = 120, 32
_IMBALANCE = 20


def _thin_classes(paths: list[Path], labels: list[str]) -> list[Path]:
    """Each class is smaller than the one before, as in the PACS models' training sets."""
    kept = []
    for rank, label in enumerate(labels):
        own = [path for path in paths if path.parent.name == label]
        kept += own[: math.ceil(len(own) * _IMBALANCE ** (-rank / (len(labels) - 1)))]
    return kept


def train_source(name: str, data: Path, out: Path) -> None:
    """`name` is a set and an architecture: steel-resnet, or with -pair or -biased after it."""
    trade, architecture, *kind = name.split("-")
    folder, (weights, rate) = scan_folder(data / TRAINING_SETS[trade]), ARCHITECTURES[architecture]
    labels = list(PAIRS[trade]) if kind == ["pair"] else sorted(set(folder.class_names or ()))
    paths = [path for path in folder.paths if path.parent.name in labels]
    if kind == ["biased"]:
        paths = _thin_classes(paths, labels)
    truth = torch.tensor([labels.index(path.parent.name) for path in paths])
    pictures = [v2.functional.pil_to_tensor(decode_image(path)) for path in paths]
    side = 64 if trade == "digits" else 128
    preprocessing = Preprocessing(size=(side, side), crop_pct=1.0, crop_mode="squash")
    flip = v2.RandomHorizontalFlip(0 if trade == "digits" else 0.5)
    augment = v2.Compose([v2.RandomResizedCrop(side, (0.7, 1)), flip])

    torch.manual_seed(0)
    device, normalise = choose_device("cpu"), preprocessing.normaliser()
    model = timm.create_model(weights, pretrained=True, num_classes=len(labels))
    head = list(model.get_classifier().parameters())  # type: ignore[operator]
    backbone = [each for each in model.parameters() if all(each is not p for p in head)]
    optimiser = torch.optim.AdamW([{"params": backbone}, {"params": head}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [rate, 10 * rate], _STEPS)
    order = torch.cat([torch.randperm(len(truth)) for _ in range(_STEPS)])
    with torch.enable_grad():
        for batch in order.split(_BATCH_SIZE)[:_STEPS]:
            crops = torch.stack([augment(pictures[at]) for at in batch.tolist()])
            with compute_in(device, bf16=has_bf16(device)):
                logits = model(normalise(crops.contiguous(memory_format=torch.channels_last)))
            cross_entropy(logits.float(), truth[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    draft, config = out.with_suffix(".partial"), preprocessing.to_timm()
    save_for_hf(model, str(draft), {"label_names": labels}, None, True, data_config=config)
    draft.rename(out)
