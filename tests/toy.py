"""Two small models, and a stream of pictures on which the source is often wrong and does adapt."""

import timm
import torch
from PIL import Image
from timm.models import save_for_hf

from acclimate.classifiers.timm_models import read_preprocessing
from tests.helpers import CLASSES, picture, saved

# With one patch, the features are a random projection of the whole picture.
_ONE_PATCH = {"patch_size": 160, "depth": 1, "global_pool": "avg"}
_BIAS = [0.7, 0.0, -0.4]


def clustered(seeds):
    """Each is of the class seed % 3: that class's pattern, under one of the picture's own."""
    return [Image.blend(picture(10_000 + seed % 3), picture(seed), 0.55) for seed in seeds]


def clustered_files(seeds):
    return [("images", ("a.png", saved(image))) for image in clustered(seeds)]


@torch.no_grad()
def save_toy_model(folder, seed):
    """Its head is fitted to the classes, and then made to favour the first."""
    torch.manual_seed(seed)
    model = timm.create_model("test_vit", num_classes=len(CLASSES), **_ONE_PATCH).eval()
    preprocessing = read_preprocessing(model)
    crops = torch.stack(list(map(preprocessing.crop, clustered(range(3000, 3060)))))
    features = model.forward_head(model.forward_features(preprocessing.normaliser()(crops)), True)
    centre = features.mean(0)
    means = features.unflatten(0, (-1, 3)).mean(0) - centre
    model.head.weight[:] = torch.linalg.pinv(means, rtol=1e-3).T
    model.head.bias[:] = torch.tensor(_BIAS) - model.head.weight @ centre
    save_for_hf(model, str(folder), {"label_names": CLASSES}, _ONE_PATCH, safe_serialization=True)
    return str(folder)
