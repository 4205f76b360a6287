import asyncio
import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from acclimate import AcclimateError, LabelError, SettingError
from acclimate.classifiers.labels import Labels
from acclimate.imaging.samples import Decoding
from acclimate_service.cli.replay.corruptions import CORRUPTIONS, corrupt
from acclimate_service.cli.replay.details import Comparison
from acclimate_service.cli.replay.feedback import Feedback, Labeller
from acclimate_service.cli.replay.load import Load, Record, Sender
from acclimate_service.cli.replay.orders import arrange
from acclimate_service.cli.replay.plan import Item, Scenario
from acclimate_service.cli.replay.report import build_report
from acclimate_service.cli.replay.target import Answer
from tests.helpers import CLASSES, picture, run


def plan(*folders, **options):
    scenario = Scenario(sources=list(map(str, folders)), **options)
    return scenario.plan(scenario.scan(folders[0]), Labels(CLASSES), Decoding())


@given(classes=st.lists(st.integers(0, 5), min_size=1), seed=st.integers(0, 9))
def test_orders_send_each_image_at_most_once(classes, seed):
    iid, by_class, rsut = (
        arrange(classes, o, random.Random(seed)) for o in ("iid", "sorted", "rsut")
    )
    assert sorted(iid) == sorted(by_class) == list(range(len(classes)))
    assert [classes[at] for at in by_class] == sorted(classes)
    assert len(set(rsut)) == len(rsut)
    assert {classes[at] for at in rsut} == set(classes)


def test_rsut_favours_the_last_class_throughout():
    classes = ["a", "b", "c"] * 1000
    sent = [classes[at] for at in arrange(classes, "rsut", random.Random(0))]
    assert Counter(sent) == {"c": 1000, "b": 316, "a": 100}
    assert "a" in sent[-100:]


@pytest.mark.parametrize("name", [name for name in CORRUPTIONS if name != "none"])
def test_corruptions_are_seeded_and_have_severities(name):
    mild, again, strong = (corrupt(picture(), name, level, 7).tobytes() for level in (2, 2, 5))
    assert mild == again
    assert len({picture().tobytes(), mild, strong}) == 3


def test_noise_has_the_stated_sigma():
    noisy = corrupt(Image.new("RGB", (200, 200), (128, 128, 128)), "noise", 3, 0)
    assert np.asarray(noisy).std() / 255 == pytest.approx(0.18, abs=0.003)


def test_corruptions_play_in_sequence_and_ramp(labelled_folder):
    items = plan(labelled_folder, corruptions=["fog", "none", "fog"], ramp=True)
    assert Counter(item.domain for item in items) == {"day+fog": 12, "day": 12, "day+fog (2)": 12}
    assert [item.severity for item in items[:12]] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert items[0].read() == items[0].path.read_bytes()
    assert items[11].read() != items[11].path.read_bytes()


def test_class_folders_match_labels_and_clutter_is_ignored(labelled_folder):
    for clutter in (".DS_Store", "notes.txt", "dog/._0.PNG"):
        (labelled_folder / clutter).write_text("clutter")
    matched = Counter((item.path.parent.name, item.class_index) for item in plan(labelled_folder))
    assert matched == {("CAT", 0): 4, ("dog", 1): 4, ("2", 2): 4}


def test_a_folder_that_matches_no_class_is_named(labelled_folder):
    (labelled_folder / "dog").rename(labelled_folder / "wolf")
    with pytest.raises(LabelError, match="'wolf'"):
        plan(labelled_folder)
    assert len(plan(labelled_folder, unlabelled=True)) == 12


def test_loose_images_beside_class_folders_are_ambiguous(labelled_folder):
    picture().save(labelled_folder / "stray.png")
    with pytest.raises(SettingError, match=r"stray\.png"):
        plan(labelled_folder)


def test_scores_follow_from_the_answers(tmp_path):
    items = [
        Item(tmp_path, domain, c, "none", 0, 0, Decoding())
        for domain, c in zip("aabb", (0, 0, 0, 1), strict=True)
    ]
    answers = [Answer("", 0, adapted, 0.95, 0.75, 0) for adapted in (0, 1, 0, 1)]
    record = Record(items, dict(enumerate(answers)), [0.1, 0.3], seconds=2)
    report = build_report([record], Labels(CLASSES))
    assert report.overall.accuracy == Comparison(75, 75)
    assert report.overall.class_mean_accuracy == Comparison(50, pytest.approx(250 / 3))
    assert report.domains["a"].accuracy == Comparison(100, 50)
    assert (report.overall.changed, report.images_per_second) == (50, 2)
    assert report.latency_ms["p50"] == pytest.approx(200)
    assert report.classes_that_lost == {}
    assert [each.precision for each in report.details.classes] == [
        Comparison(75, 100),
        Comparison(None, 50),
    ]
    confusions = {(each.truth, each.answer): each.images for each in report.details.confusions}
    assert confusions == {("Dog", "cat"): Comparison(1, 0), ("cat", "Dog"): Comparison(0, 1)}
    errors = [each.error for each in vars(report.details.calibration).values()]
    assert errors == pytest.approx([20, 0])
    repeated = Record(items * 10, dict(enumerate(answers * 10)), [0.1], seconds=2)
    losses = build_report([repeated], Labels(CLASSES)).classes_that_lost
    assert losses == {"cat": Comparison(100, pytest.approx(200 / 3))}


def test_the_simulated_user_labels_the_stated_shares():
    labeller = Labeller(Feedback(feedback_share=0.02, wrong_share=0.1), classes=5, seed=0)
    assert sum(labeller.watch("a", [(str(at), 3)]) for at in range(1000)) == 20
    labels = Counter(labeller.label(map(str, range(1010))).values())
    assert labels.total() == 1000
    assert labels[3] == pytest.approx(900, abs=30)


class StalledTarget:
    """Answers nothing until `requests` are waiting, and then fails the first of them."""

    def __init__(self, requests):
        self.barrier, self.streams = asyncio.Barrier(requests), []

    async def open_stream(self, stream):
        self.streams.append(stream)

    async def describe(self, stream):
        raise AcclimateError("gone")

    async def forget(self, stream):
        self.streams.remove(stream)

    async def predict(self, images, stream, logits):
        if await asyncio.wait_for(self.barrier.wait(), 30) == 0:
            raise AcclimateError("refused")
        return [Answer("", 0, 0, 1, 1, 0)] * len(images)


@pytest.mark.parametrize("pace", [{"rate": 1000}, {"concurrency": 6}])
def test_requests_do_not_wait_for_earlier_ones(labelled_folder, pace):
    target, load = StalledTarget(6), Load(batch_size=2, streams=3, **pace)
    labeller = Labeller(Feedback(), classes=3, seed=0)
    record = asyncio.run(
        Sender(target, plan(labelled_folder), load, labeller, lambda _: None).run()
    )
    assert (len(record.answers), record.errors, target.streams) == (10, {"refused": 1}, [])


def test_in_process_and_over_http_agree(server, tiny_flags, labelled_folder, tmp_path):
    (labelled_folder / "dog" / "broken.jpg").write_bytes(b"<html>")
    common = ["replay", labelled_folder, "--batch-size", 5, "--feedback", 0.25, "--json", "-"]
    streams_before = server.get("/streams").json()
    local = run(*common, *tiny_flags, "--precision", "fp32", "--plot", tmp_path / "plot.png")
    remote = run(*common, "--url", server.base_url)

    report, twin = json.loads(local.stdout), json.loads(remote.stdout)
    assert report["overall"] == twin["overall"]
    assert report["overall"]["images"] == 12
    assert report["labels_given"] == twin["labels_given"] == 3
    assert list(report["skipped"]) == list(twin["skipped"]) == [f"{labelled_folder}/dog/broken.jpg"]
    assert "class-mean" in remote.stderr
    assert server.get("/streams").json() == streams_before
    with Image.open(tmp_path / "plot.png") as plot:
        assert len(plot.convert("RGB").getcolors(2**16)) > 10


def test_a_learner_can_be_chosen_on_a_running_server(server, labelled_folder):
    settings = ["--learner", "roid", "--no-guard", "--step-images", 4]
    run("replay", labelled_folder, "--url", server.base_url, "--stream", "tried", *settings)
    info = server.get("/streams/tried").json()
    assert (info["learner"], info["guard"], info["steps"] > 0) == ("roid", False, True)


def test_an_unlabelled_folder_gives_load_figures(server, labelled_folder, tmp_path):
    plot = tmp_path / "plot.svg"
    result = run("replay", labelled_folder / "dog", "--url", server.base_url, "--plot", plot)
    assert all(word in result.stdout for word in ("changed", "images/s", "p99"))
    assert "accuracy" not in result.stdout
    assert "changed answers" in plot.read_text()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--url", "{url}/elsewhere"], "acclimate serve"),
        (["--url", "{url}", "--model", "resnet18"], "its own --model"),
        (["--url", "127.0.0.1:99999"], "port"),
        (["--corrupt", "rain"], "gaussian_noise"),
        (["--rate", "2", "--concurrency", "2"], "not both"),
        (["--stream", "a", "--orders", "2"], "leave --stream out"),
        (["--unlabelled", "--fail-on-harm"], "needs true labels"),
        (["--plot", "nowhere/plot.png"], "folder that exists"),
    ],
)
def test_a_wrong_option_ends_in_one_sentence(server, labelled_folder, arguments, advice):
    result = run("replay", labelled_folder, *(a.format(url=server.base_url) for a in arguments))
    assert result.returncode == 1
    (sentence,) = result.stderr.splitlines()
    assert advice in sentence
