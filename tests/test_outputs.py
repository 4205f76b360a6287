"""A model that has squashed its own outputs keeps its own scores."""

import pytest
import timm
import torch
from torch import nn

import acclimate
from acclimate import ModelError, Preprocessing
from benchmarks.harness import load_model
from tests.helpers import pictures
from tests.test_other_runtimes import export

PREPROCESSING = Preprocessing(size=16)
IMAGES = pictures(*range(6))
ENDINGS = {
    "logits": (lambda x: x, "logits"),
    "log-softmax": (lambda x: x.log_softmax(1), "logits"),
    "softmax": (lambda x: x.softmax(1), "probabilities"),
    "softmax in 256ths": (
        lambda x: (256 * x.softmax(1)).round().clamp(0, 255) / 256,
        "probabilities",
    ),
    "counts of 256": (lambda x: (256 * x.softmax(1)).round(), "probabilities"),
    "per cent": (lambda x: 100 * x.softmax(1), "probabilities"),
    "sigmoid": (torch.sigmoid, "sigmoid"),
}


class Exclusive(nn.Module):
    """Only its top logit is above 0, as in a model that was trained on one class an image."""

    def __init__(self, ending, classes=40):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.ending = nn.Linear(3 * 16 * 16, classes), ending

    def forward(self, images):
        logits = 4 * self.head(images.flatten(1))
        return self.ending(logits - logits.topk(2).values.mean(1, keepdim=True))


@pytest.mark.parametrize("as_onnx", [False, True], ids=["module", "onnx"])
@pytest.mark.parametrize("name", ENDINGS)
@torch.no_grad()
def test_confidences_are_the_models_own(name, as_onnx, tiny, tmp_path):
    (ending, kind), crops = ENDINGS[name], torch.stack(list(map(PREPROCESSING.crop, IMAGES)))
    model, pixels = Exclusive(ending), PREPROCESSING.normaliser()(crops)
    own = model(pixels).softmax(1) if kind == "logits" else model(pixels)
    model = export(model, pixels, tmp_path / "m.onnx") if as_onnx else model
    options = {"preprocessing": PREPROCESSING, "generic": tiny["generic"], "precision": "fp32"}
    adapter = acclimate.Adapter(model, **options)
    assert adapter.model().outputs == kind
    expected = own.sort(descending=True).values[:, :5] / {
        "per cent": 100,
        "counts of 256": 256,
    }.get(name, 1)
    for shadow in (False, True):
        adapter.set_shadow(shadow)
        answers = adapter.predict(IMAGES)
        found = torch.tensor([[score.confidence for score in each.top] for each in answers])
        torch.testing.assert_close(found, expected)
        assert [each.source for each in answers] == [each.top[0] for each in answers]
        assert [each.class_index for each in answers] == own.argmax(1).tolist()


def test_a_multi_label_model_is_refused_until_the_user_says_that_it_is_none():
    model = Exclusive(lambda logits: (logits + 3).sigmoid())
    with pytest.raises(ModelError, match=r"multi-label .* `--outputs sigmoid`"):
        load_model(model, preprocessing=PREPROCESSING)
    reading = load_model(model, preprocessing=PREPROCESSING, outputs="sigmoid").outputs
    logits = torch.tensor([[-3.0, 0.0, 8.0]])
    torch.testing.assert_close(reading.read_logits(logits.sigmoid()), logits, atol=1e-3, rtol=0)


def test_small_positive_logits_are_not_taken_for_scores():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].weight.data.fill_(0.02)
    model[2].bias.data.fill_(0.3)
    assert load_model(model, preprocessing=PREPROCESSING).outputs.kind == "logits"
    with pytest.raises(ModelError, match="not probabilities"):
        load_model(model, preprocessing=PREPROCESSING, outputs="probabilities")


def test_a_timm_model_whose_head_ends_in_a_softmax():
    model = timm.create_model("test_resnet", num_classes=3)
    model.fc = nn.Sequential(model.fc, nn.Softmax(1))
    assert load_model(model).outputs.kind == "probabilities"
