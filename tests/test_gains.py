"""Quick cases from the accuracy benchmark, on real models and images, that guard its figures."""

from dataclasses import replace

import pytest

from acclimate.options import MODEL
from acclimate_service.cli.replay.feedback import Feedback
from benchmarks.features import FeatureCache
from benchmarks.scoring import Setup, play
from benchmarks.specialist_streams import BLOOD
from benchmarks.streams import CARTOON, FLICKR, MOBILENET, Case, in_turn, mostly, shuffled

DEFAULT = Setup("consensus")


@pytest.fixture(scope="module")
def measure(assets, lasting_cache):
    features = FeatureCache(assets, lasting_cache / "features", "auto")

    def measure(model, images, order=shuffled, setup=DEFAULT):
        case = Case("", model, [images], order)
        return play(features, case, Setup("source"), 0), play(features, case, setup, 0)

    return measure


@pytest.mark.parametrize(("order", "gain"), [("iid", 35), ("sorted", 17)])
def test_gain_on_a_far_domain(measure, order, gain):
    source, adapted = measure("pacs_photo", CARTOON, in_turn(order))
    assert adapted.class_mean > source.class_mean + gain


def test_one_image_a_request_is_about_as_good(measure):
    _, batched = measure("pacs_cartoon", CARTOON)
    _, single = measure("pacs_cartoon", CARTOON, setup=replace(DEFAULT, batch_size=1))
    assert single.class_mean > batched.class_mean - 2
    # About half of that is the price of the limit on confidence: see docs/signals.md.
    assert batched.calibration_error < 0.15


def test_feedback_helps_even_when_some_is_wrong(measure):
    taught = replace(DEFAULT, feedback=Feedback(feedback_share=0.02, wrong_share=0.1))
    _, alone = measure("pacs_photo", CARTOON, in_turn("rsut"))
    _, helped = measure("pacs_photo", CARTOON, in_turn("rsut"), taught)
    assert helped.class_mean > alone.class_mean


@pytest.mark.parametrize("model", ["pacs_photo", "pacs_cartoon"])
@pytest.mark.parametrize("share", [1, 0.95])
def test_no_harm_where_one_class_dominates(measure, model, share):
    for rank in range(7):
        source, adapted = measure(model, CARTOON, mostly([rank], share))
        assert adapted.plain >= source.plain - 1


@pytest.mark.parametrize("model", [MODEL, MOBILENET])
def test_no_harm_where_classes_seldom_repeat(measure, model):
    source, adapted = measure(model, FLICKR)
    assert adapted.class_mean >= source.class_mean - 1


@pytest.mark.parametrize("reference", [False, True])
def test_blood_cells_under_a_colour_cast(measure, reference):
    cast, setup = replace(BLOOD, corruption="cast"), replace(DEFAULT, reference=reference)
    source, adapted = measure("blood-resnet", cast, setup=setup)
    assert adapted.class_mean > max(88, source.class_mean)
    for rank in range(4):
        source, adapted = measure("blood-resnet", cast, mostly([rank]), setup)
        assert adapted.plain >= source.plain - 1


def test_robust_knn_matches_its_reference_figure(measure):
    _, papers = measure(MODEL, FLICKR, setup=Setup("robust-knn"))
    assert papers.class_mean == pytest.approx(29.8, abs=3)


def test_true_priors_help_an_adapted_stream(measure):
    _, alone = measure("pacs_photo", CARTOON, in_turn("rsut"))
    _, told = measure("pacs_photo", CARTOON, in_turn("rsut"), replace(DEFAULT, knows=("priors",)))
    assert told.plain > alone.plain + 5
