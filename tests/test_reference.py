"""`--reference`: its formats, its refusals, its cache, and its way to each bank."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import acclimate
from acclimate import Adapter, ImageError, LabelError, Labels, ModelError, SettingError
from acclimate.bank import reference_loading
from acclimate.classifiers.reference_files import find_reference
from acclimate.engines import file_features
from acclimate.engines.runner import Runner
from acclimate.methods.knn import Knn
from acclimate.options import ModelOptions, Schedule
from acclimate.types import ReferenceInfo, StreamKey
from acclimate_service import cli
from benchmarks.harness import keep_streams, serving
from tests.helpers import CLASSES, DEVICES, saved
from tests.toy import clustered, clustered_files

FOLDERS = ["CAT", "dog", "2"]
TABLES = {
    "bare": "CAT/0.png,cat\ndog/1.png,Dog\n2/2.png,crème brûlée\n",
    "label first": "0,CAT/0.png\n1,dog/1.png\n2,2/2.png",
    "excel": "\ufeffsep=;\r\nClass;File Name\r\ncat;CAT\\0.png\r\ndog;.\\dog\\1.png\r\n"
    "2;2\\2.png\r\n;\r\n",
    "pandas": ",photo,kind\n0,CAT/0.png,0.0\n1,dog/1.png,1.0\n2,2/2.png,2.0\n",
    "pandas, tabs": "\tphoto\tkind\n0\tCAT/0.png\t0\n1\tdog/1.png\t1\n2\t2/2.png\t2\n",
    "padded": 'image , label\n\n CAT/0.png , cat\n"dog/1.png", "Dog"\n2/2.png, crème_brûlée ,\n',
    "extra columns": "name,mask,image_path,note,label\n"
    f'a,dog/4.png,CAT/0.png,"x; y, z",cat\nb,dog/4.png,dog/1.png,{"long" * 99},dog\n'
    "c,dog/4.png,2/2.png,,2\n",
    "spaces": "CAT/0.png 0\ndog/1.png  1\n2/2.png 2\n",
    "absolute": "path,label\nROOT/CAT/0.png,cat\nROOT/dog/1.png,dog\nROOT/2/2.png,2\n",
}


def write_classes(root, seeds):
    for seed, image in zip(seeds, clustered(seeds), strict=True):
        (root / FOLDERS[seed % 3]).mkdir(parents=True, exist_ok=True)
        image.save(root / FOLDERS[seed % 3] / f"{seed}.png")
    return root


def write_table(folder, content):
    (table := folder / "list.csv").write_bytes(
        content if isinstance(content, bytes) else content.replace("ROOT", str(folder)).encode()
    )
    return table


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "my reference", range(12))


@pytest.fixture
def load(toy):
    def load(path, **options):
        adapter = Adapter(**toy | {"precision": "fp32"} | options, reference=path)
        return adapter.manager.factory.config.reference

    return load


@pytest.fixture
def flags(toy):
    return ["--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"]


@pytest.fixture
def decoded(monkeypatch):
    """The images that have been decoded."""
    images, prepare = [], Runner.prepare

    def note(self, image, *options):
        images.append(image)
        return prepare(self, image, *options)

    monkeypatch.setattr(Runner, "prepare", note)
    return images


@pytest.mark.parametrize("device", DEVICES)
def test_every_bank_has_the_features_that_a_request_would_get(toy, folder, device, monkeypatch):
    monkeypatch.setattr(file_features, "_FILES_A_BATCH", 5)
    with torch.inference_mode():
        adapter = Adapter(**toy, precision="fp32", device=device, reference=folder)
    paths = sorted(folder.glob("*/*"))
    truth = [int(path.stem) % 3 for path in paths]
    answers = [each.source.class_index for each in adapter.predict(paths, stream="a")]
    adapter.configure("b")
    first, second = (adapter.manager.pool.streams[StreamKey("", n)].bank.reference for n in "ab")
    expected = adapter.manager.encode(paths, exact=False)

    assert first is second
    assert first.label.tolist() == truth
    assert first.label.device == expected.logits.device
    assert not first.logits.is_inference()
    for name in ("generic_features", "logits"):
        torch.testing.assert_close(getattr(first, name), getattr(expected, name), atol=1e-4, rtol=0)
    right = sum(map(int.__eq__, answers, truth, strict=True))
    assert 0 < right < 12
    assert adapter.model().reference == ReferenceInfo(12, 3, right / 12)


def test_one_image_is_enough_and_none_is_needed(toy, tmp_path):
    adapter = Adapter(**toy, precision="fp32", reference=write_classes(tmp_path / "one", [0]))
    assert str(adapter.model().reference) == "1 image of 1 class; the model gets 100.0% right"
    assert len(adapter.predict(clustered(range(90)))) == 90
    assert Adapter(**toy, precision="fp32").model().reference is None


@pytest.mark.parametrize("form", TABLES)
def test_a_csv_as_people_save_it(folder, form):
    files = find_reference(write_table(folder, TABLES[form]))
    assert files.paths == [folder / FOLDERS[at] / f"{at}.png" for at in range(3)]
    assert files.class_indices(Labels(CLASSES)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("\n", "it is empty"),
        ("path,label\n", "no column names files that exist"),
        ("id,label\n0,cat\n", r"no column names files that exist.*'0', 'cat'"),
        ("CAT/0.png\ndog/1.png\n", "no column could hold the labels"),
        ("path,cat,dog\nCAT/0.png,1,0\n", "more than one column could hold the labels"),
        ("CAT/0.png,dog/1.png,cat\n", "more than one column could hold the paths"),
        ("path,label\nCAT/0.png,cat\ndog/1.png,\n", "'dog/1.png' has no label"),
        ("CAT/0.png,\ndog/1.png,dog\n", "'CAT/0.png' has no label"),
        ("path,label\nCAT/0.png,cat,dog\n", "'CAT/0.png' has more cells"),
        ("gone.png,cat\ndog/1.png,dog\n", r"gone\.png: no such file"),
        ("path,label\nCAT/0.png,crème\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_csv_that_cannot_be_used_is_refused_before_models_load(folder, content, why):
    with pytest.raises(acclimate.AcclimateError, match=why):
        Adapter("no-such-model", reference=write_table(folder, content))


def test_a_folder_that_cannot_be_used_is_refused_before_models_load(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copy(folder / "dog/1.png", folder / "loose.png")
    for path, why in {
        "": "does not exist",
        tmp_path / "gone": "gone' does not exist",
        tmp_path / "empty": "no images in .*empty",
        folder / "dog": r"no class, such as 1\.png",
        folder: r"no class, such as loose\.png",
    }.items():
        with pytest.raises(SettingError, match=why) as raised:
            Adapter("no-such-model", reference=path)
        assert "--unlabelled" not in str(raised.value)


def test_an_unknown_class_is_refused_before_extractors_load(folder, load):
    (folder / "dog").rename(folder / "dogs")
    with pytest.raises(LabelError, match=r"my reference, 'dogs' .*did you mean 'Dog'") as raised:
        load(folder, generic="no-such-model")
    assert "--unlabelled" not in str(raised.value)


def test_an_unreadable_image_is_named_and_other_files_are_skipped(folder, load, decoded, caplog):
    (folder / "dog/notes.txt").write_text("from the night shift")
    (bad := folder / "dog/z.jpg").write_text("not found")
    with pytest.raises(ImageError, match=r"z\.jpg: not a JPEG"):
        load(folder)
    assert not decoded
    bad.write_bytes(saved(clustered([1])[0], "JPEG")[:-300])
    with pytest.raises(ImageError, match=r"z\.jpg: cannot be read"):
        load(folder)
    bad.unlink()
    assert len(load(folder).label) == 12
    assert "notes.txt" in caplog.text


@pytest.mark.parametrize(("role", "whose"), [("model", "The model's"), ("generic", "extractor's")])
def test_outputs_that_are_not_finite_are_refused(toy, folder, load, tmp_path, role, whose):
    broken = shutil.copytree(toy[role], tmp_path / "broken")
    weights = load_file(f"{toy[role]}/model.safetensors")
    save_file(
        weights | {"pos_embed": weights["pos_embed"] * torch.nan}, broken / "model.safetensors"
    )
    with pytest.raises(ModelError, match=rf"{whose} output is not finite .*11\.png"):
        load(folder, **{role: broken})


def test_a_picture_counts_once_and_not_at_all_with_two_labels(folder, load, caplog):
    clustered([0])[0].save(folder / "CAT/again.bmp")
    shutil.copy(folder / "dog/1.png", folder / "CAT/wrong.png")
    assert Counter(load(folder).label.tolist()) == {0: 4, 1: 3, 2: 4}
    assert f"{folder / 'CAT/wrong.png'} = {folder / 'dog/1.png'}" in caplog.text
    with pytest.raises(LabelError, match="same picture in two classes"):
        load(write_table(folder, "dog/1.png,dog\ndog/1.png,cat"))


def test_a_large_set_is_thinned_in_its_commonest_classes(
    tmp_path, load, decoded, caplog, monkeypatch
):
    monkeypatch.setattr(reference_loading, "MOST_IMAGES", 12)
    folder = write_classes(tmp_path / "large", [*range(0, 60, 3), *range(1, 24, 3), 2, 5])
    assert Counter(load(folder).label.tolist()) == {0: 5, 1: 5, 2: 2}
    assert "has 30 images. A sample of 12" in caplog.text
    load(folder)
    assert len(decoded) == 12
    assert not set(sorted(folder.glob("CAT/*"))[:5]) <= set(decoded)


def test_a_restart_decodes_nothing_and_has_todays_labels(folder, load, decoded):
    first = load(write_table(folder, "CAT/0.png,cat\ndog/1.png,dog"))
    second = load(table := write_table(folder, "CAT/0.png,cat\ndog/1.png,2"))
    reordered = load(table, labels=["2", "Dog", "cat"])
    assert len(decoded) == 2
    assert second.generic_features.equal(first.generic_features)
    assert second.logits.equal(first.logits)
    assert [each.label.tolist() for each in (first, second, reordered)] == [[0, 1], [0, 2], [2, 0]]


def test_a_changed_file_is_noticed_by_its_time_size_or_path(folder, load):
    def replace(path, content, time):
        path.write_bytes(content)
        os.utime(path, (time, time))

    def encode(path):
        return tuple(load(write_table(folder, f"{path.name},cat")).logits[0].tolist())

    a, b, c, d = (saved(image, "BMP") for image in clustered(range(4)))
    seen = set()
    for name, content, time in [("x", a, 1), ("x", b, 2), ("x", c + b"\0", 2), ("y", d + b"\0", 2)]:
        replace(folder / name, content, time)
        seen.add(encode(folder / name))
    assert len(seen) == 4


def test_a_change_to_the_models_or_to_decoding_is_noticed(toy, folder, load, decoded):
    load(folder)
    for change in [
        {"model": toy["generic"]},
        {"generic": toy["model"]},
        {"preprocessing": {"mean": 0.3}},
        {"outputs": "sigmoid"},
        {"precision": "bf16"},
        {"bit_depth": 12},
        {"bands": [3, 2, 1]},
    ]:
        decoded.clear()
        load(folder, **change)
        assert len(decoded) == 12, change


def test_a_damaged_shared_or_unwritable_cache_gives_the_same(folder, load, cache, decoded):
    with ThreadPoolExecutor(3) as threads:
        expected, *others = threads.map(load, [folder] * 3)
    (tensors,) = cache.glob("*/*/tensors")
    tensors.write_bytes(tensors.read_bytes()[:-8] + bytes(8))
    decoded.clear()
    others += [load(folder), load(folder)]
    assert len(decoded) == 12
    shutil.rmtree(cache)
    # Unlike a folder's permissions, this stops root too.
    cache.touch()
    for other in [*others, load(folder)]:
        torch.testing.assert_close(vars(other), vars(expected))


@pytest.mark.parametrize("starts_with_one", [False, True])
def test_it_is_no_part_of_a_store_or_of_a_streams_size(toy, folder, tmp_path, starts_with_one):
    sizes, paths = set(), [None, folder][:: -1 if starts_with_one else 1]
    for start, path in enumerate(paths, 1):
        adapter = Adapter(**toy, precision="fp32", method="source", reference=path)
        with keep_streams(adapter, str(tmp_path / "state")) as pool:
            for name in ("kept", f"new-{start}"):
                adapter.predict(clustered([start]), stream=name)
            assert adapter.describe("kept").bank_size == start
            assert bool(pool.streams[StreamKey("", "kept")].bank.reference) == bool(path)
            sizes.add(pool.streams[StreamKey("", f"new-{start}")].count_bytes())
    assert len(sizes) == 1


def test_a_server_shows_it(flags, folder):
    with serving(*flags, env={"ACCLIMATE_REFERENCE": str(folder)}) as server:
        assert server.post("/predict", files=clustered_files(range(3))).is_success
        shown = server.get("/model").json()["reference"]
        with acclimate.Client(str(server.base_url)) as client:
            assert client.model().reference == ReferenceInfo(12, 3, shown["accuracy"])
    line = f"reference      12 images of 3 classes; the model gets {shown['accuracy']:.1%} right"
    assert line in server.banner


def test_replay_shows_it_and_refuses_to_score_its_images(flags, folder, tmp_path):
    def replay(images, reference, *more):
        arguments = ["replay", images, "--reference", reference, "--json", "-", *flags, *more]
        return CliRunner().invoke(cli.acclimate, list(map(str, arguments)), catch_exceptions=False)

    result = replay(write_classes(tmp_path / "new", range(20, 26)), folder)
    assert "reference      12 images of 3 classes" in result.stderr
    assert json.loads(result.stdout)["overall"]["images"] == 6
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(SettingError, match="holds 12 of the images to be scored"):
        replay(folder, tmp_path / "link")
    with pytest.raises(SettingError, match="holds 3 of the images to be scored"):
        replay(folder, write_table(folder, TABLES["bare"]))
    assert replay(folder, folder, "--unlabelled").exit_code == 0


def test_adapt_votes_with_it_and_resumes_only_with_the_same(toy, folder, tmp_path, monkeypatch):
    def retrain():
        options = ModelOptions(**toy, precision="fp32", reference=folder)
        acclimate.retrain(images, tmp_path / "out", options, Schedule(method="knn"), lines.append)

    def interrupt(self, rows):
        raise KeyboardInterrupt(len(self.bank.reference.label))

    images, lines = write_classes(tmp_path / "new", range(20, 84)), []
    monkeypatch.setattr(Knn, "predict", interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt, match="12"):
            retrain()
    assert "12 images of 3 classes" in lines[1]
    (folder / "dog/1.png").rename(folder / "CAT/1.png")
    with pytest.raises(SettingError, match="repeat that run's command"):
        retrain()
