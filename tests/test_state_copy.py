"""`acclimate state copy`: backups, moves between stores, and labels for the next model."""

import contextlib
import shutil
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

import acclimate
from acclimate_service import cli
from acclimate_service.storage.copying import describe_labels_left_behind
from benchmarks.harness import keep_streams, save_random_model
from tests.helpers import CLASSES, answer, encoded, new_stream
from tests.toy import clustered


def copy(*arguments):
    line = ["state", "copy", *map(str, arguments)]
    return CliRunner().invoke(cli.acclimate, line, catch_exceptions=False).output


@contextlib.contextmanager
def opened(address, **options):
    adapter = acclimate.Adapter(**options, precision="fp32")
    with keep_streams(adapter, address and str(address)):
        yield adapter


def teach(adapter):
    """Labels in the bank and late ones, of each class, and settings."""
    found = adapter.predict(clustered(range(200)), names=range(200))
    adapter.feedback({str(at): at % 3 for at in [*range(6), *range(190, 199)]} | {"199": "unknown"})
    adapter.configure(costs={"dog": 2}, priors=dict(zip(CLASSES, (3, 2, 1), strict=True)))
    adapter.configure("fixed", copy_of="default", frozen=True, shadow=True)
    return found


def test_a_live_store_is_backed_up_and_restored(durable, backend, toy, tmp_path):
    probe = clustered(range(300, 330))
    with durable(**toy) as adapter:
        teach(adapter)
        adapter.set_shadow(True)
        assert "2 streams with 32 labels" in copy(backend.address, tmp_path / "backup")
        labels, expected = adapter.labels(), adapter.predict(probe, stream="fixed")
        with pytest.raises(acclimate.StateError, match="nothing is overwritten"):
            copy(tmp_path / "backup", backend.address)
        for name in ("default", "fixed"):
            adapter.forget(name)
        adapter.set_shadow(False)
    copy(tmp_path / "backup", backend.address)
    with durable(**toy) as adapter:
        assert (adapter.labels(), adapter.describe().shadow) == (labels, True)
        assert adapter.predict(probe, stream="fixed") == expected
    with pytest.raises(acclimate.SettingError, match="no store in"):
        copy(tmp_path / "typo", tmp_path / "other")
    assert not (tmp_path / "typo").exists()


def test_labels_and_settings_follow_their_names_to_a_model_with_another_class(toy, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    model = save_random_model("test_resnet", tmp_path / "model", ["bird", *CLASSES[::-1]])
    later = {"model": model, "generic": toy["generic"]}
    with opened(old, **toy, bank_capacity=128) as adapter:
        teach(adapter)
        labels, before = adapter.labels(), adapter.describe()
    with pytest.raises(acclimate.StateError, match="acclimate state copy"), opened(old, **later):
        pass
    copy(old, new, "--model", model, "--generic", toy["generic"])
    with opened(new, **later) as adapter:
        info = adapter.describe()
        assert (adapter.labels(), info.bank_size, info.costs) == (labels, 128, {"Dog": 2})
        assert (info.priors, info.measured_accuracy) == (before.priors | {"bird": 1}, None)
        assert adapter.suggest() == adapter.suggest(purpose="audit") == []
        assert adapter.feedback({"189": "bird"}).labels == 17
        fixed = adapter.describe("fixed")
        assert (fixed.frozen, fixed.shadow) == (True, True)
        assert len(adapter.predict(clustered([1]), stream="fixed")) == 1
        assert adapter.predict(clustered([192, 193]))[1].label == CLASSES[1]
        again = adapter.predict(clustered([*range(400, 464), 190, 191, 188]))
        assert [each.label for each in again[-3:-1]] == [CLASSES[1], CLASSES[2]]
        assert adapter.feedback({again[-1].id: 0}).measured_accuracy.labels == 1
    with opened(old, **toy) as adapter:
        assert (adapter.labels(), adapter.describe().images) == (labels, 200)


def test_a_class_that_is_gone_needs_a_new_name(toy, tiny, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    with opened(old, **toy) as adapter:
        teach(adapter)
    (names := tmp_path / "labels.txt").write_text("hound\ncat")
    flags = [old, new, "--model", "external", "--labels", names, "--generic", toy["generic"]]
    with pytest.raises(acclimate.LabelError, match="--rename 'Dog=NEW'"):
        copy(*flags)
    with pytest.raises(acclimate.SettingError, match="--generic"):
        copy(*flags[:-1], tiny["generic"])
    copy(*flags, "--rename", "Dog=hound", "--rename", f"{CLASSES[2]}=unknown")
    with opened(new, model="external", labels=names, generic=toy["generic"]) as adapter:
        assert [each.label for each in adapter.labels()[:3]] == ["cat", "hound", "unknown"]
        assert adapter.describe().costs == {"hound": 2}


def test_a_start_says_which_labels_it_leaves_behind(toy, tiny, tmp_path, monkeypatch):
    def start():
        with opened(None, model=tiny["model"], generic=toy["generic"]) as adapter:
            return describe_labels_left_behind(adapter.manager.pool.store, adapter.manager.factory)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert not start()
    with opened(None, **toy) as adapter:
        teach(adapter)
    old, new = start().splitlines()[-1].split()[3:5]
    copy(old, new, "--model", tiny["model"], "--generic", toy["generic"])
    assert not start()
    shutil.rmtree(new)
    assert start()


def test_carried_labels_teach_the_new_model():
    images, truth = encoded(640), torch.arange(640) % 5
    images = replace(images, logits=4 * images.logits[:, [1, 0, 2, 3, 4]])
    answer(old := new_stream(), images.select(range(320)), 32)
    old.set_labels({images.ids[at]: at % 5 for at in range(40)})
    old.bank.carry_over({at: at for at in range(5)}, 5, 24)
    (carried := new_stream()).bank.load_state_dict(*old.bank.state_dict())
    with_labels, without = (
        (answer(each, images.select(range(320, 640)), 32).argmax(1) == truth[320:]).float().mean()
        for each in (carried, new_stream())
    )
    assert with_labels > without + 0.1
