"""A replay's verdict, and the files that back it."""

import csv
import json
import random
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from acclimate import Decoding
from acclimate_service.cli.replay.details import measure_auroc
from acclimate_service.cli.replay.plan import Item
from acclimate_service.cli.replay.target import Answer
from acclimate_service.cli.replay.verdict import find_verdict
from tests.helpers import find_program, pictures, run
from tests.toy import clustered

HOSTILE = ["=1+1", "<img src=x>", "crème"]


def simulate(rng, orders, gain=0.1, spread=0.0):
    """The source is right half of the time. Each order has a gain of its own."""
    hardness, runs = [rng.random() for _ in range(300)], []
    for _ in range(orders):
        bar = 0.5 + rng.gauss(gain, spread)
        items = (Item(Path(str(at)), "", 0, "none", 0, 0, Decoding()) for at in range(300))
        answers = (Answer("", int(each > 0.5), int(each > bar), 1, 1, 0) for each in hardness)
        runs.append(list(zip(items, answers, strict=True)))
    return runs


@pytest.mark.parametrize("spread", [0, 0.05])
def test_the_interval_allows_for_the_images_and_the_orders(spread):
    rng = random.Random(0)
    gains = [find_verdict(simulate(rng, 5, spread=spread), {}).accuracy for _ in range(100)]
    assert sum(each.low <= 10 <= each.high for each in gains) >= 90
    assert sum(each.low > 0 for each in gains) >= 60


@pytest.mark.parametrize(("gain", "result"), [(0.2, "helps"), (-0.2, "harms"), (0, "unchanged")])
def test_the_result_follows_the_gain(gain, result):
    assert find_verdict(simulate(random.Random(0), 1, gain), {}).result == result


def test_a_few_changed_files_settle_nothing():
    (run,) = simulate(random.Random(0), 1)
    fixed = [pair for pair in run if pair[1].adapted != pair[1].source]
    same = [pair for pair in run if pair[1].adapted == pair[1].source]
    runs = fixed[:2], fixed[:4] + same, fixed[:8] + same
    assert [find_verdict([each], {}).result for each in runs] == ["unclear", "unclear", "helps"]


def test_auroc_counts_ties_as_half():
    assert measure_auroc([3, 1], [1, 2, 0]) == pytest.approx(4.5 / 6)


@pytest.fixture
def replay(toy, tmp_path):
    (labels := tmp_path / "labels.json").write_text(json.dumps(HOSTILE))
    for seed, image in enumerate(clustered(range(180))):
        (folder := tmp_path / "day" / HOSTILE[seed % 3]).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{seed}.png")
    flags = ["--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"]
    return lambda *more: run("replay", tmp_path / "day", *flags, "--labels", labels, *more)


def test_a_gain_is_backed_by_a_table_and_a_page(replay, tmp_path):
    for at, image in enumerate(pictures(*range(500, 512))):
        (folder := tmp_path / ("day/Unknown" if at % 2 else "odd")).mkdir(exist_ok=True)
        image.save(folder / f"{at}.png")
    table, page_file = tmp_path / "rows.csv", tmp_path / "report.html"
    outputs = ["--json", "-", "--csv", table, "--html", page_file]
    result = replay("--fail-on-harm", "--unknown", tmp_path / "odd", *outputs)
    assert result.returncode == 0, result.stderr
    assert result.stderr.splitlines()[-1].endswith("helps on these images (5 orders).")
    report = json.loads(result.stdout)
    assert len(set(report["verdict"]["accuracy"]["by_order"])) > 1
    assert report["details"]["unknown"]["images"] == 12
    assert report["streams"][0]["reason"] in result.stderr

    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["truth"] for row in rows} == {"'=1+1", *HOSTILE[1:], "unknown"}
    right = sum(row["truth"] == row["adapted"] for row in rows)
    assert 100 * right / 180 == pytest.approx(report["overall"]["accuracy"]["adapted"])

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium")).new_page()
        page.goto(page_file.as_uri())
        shown = page.evaluate(
            "[...document.images].map((i) => [i.src.slice(0, 5), i.naturalWidth])"
        )
        assert len(shown) > 10
        assert all(scheme == "data:" and width for scheme, width in shown)
        assert HOSTILE[1] in page.inner_text("body")


def test_harm_fails_the_run(replay):
    result = replay("--class", HOSTILE[0], "--class", "2", "--orders", 2, "--fail-on-harm")
    assert result.returncode == 3
    assert "does harm" in result.stdout.splitlines()[-1]
