"""What `predict`, `replay` and `--reference` take: CSV files, remote paths and videos."""

import json
import os
import sys
from pathlib import Path

import cv2
import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

import acclimate
from acclimate_service import cli
from benchmarks.harness import serving
from tests.helpers import CLASSES, files, picture, run, saved


@pytest.fixture
def command(server):
    def invoke(*arguments, code=0):
        line = [*map(str, arguments), "--url", str(server.base_url)]
        result = CliRunner().invoke(cli.acclimate, line, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


def list_files(result):
    return [json.loads(line)["file"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("encoding", "delimiter", "newline"),
    [("utf-8-sig", ";", "\r\n"), ("utf-16", "\t", "\r\n"), ("utf-8", ",", "\r")],
)
def test_a_csv_as_a_spreadsheet_saves_it(command, labelled_folder, encoding, delimiter, newline):
    paths = sorted(labelled_folder.glob("*/*"), reverse=True)
    rows = [["Label", "Image Path", "Notes"]]
    rows += [[CLASSES[2], f"{path.parent.name}\\{path.name}", ""] for path in paths]
    text = "".join(delimiter.join(row) + newline for row in [*rows, ["", "", ""]])
    (listing := labelled_folder / "list.csv").write_bytes(text.encode(encoding))
    assert list_files(command("predict", listing, "--json")) == list(map(str, paths))
    report = json.loads(command("replay", listing, "--json", "-").stdout)
    assert max((e["images"], e["label"]) for e in report["details"]["classes"]) == (12, CLASSES[2])


def test_paths_that_fsspec_opens(command, tiny, tmp_path):
    root, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    names = [f"{CLASSES[seed % 2]}/{seed}.png" for seed in range(6)]
    memory.pipe({f"{root}/day/{name}": saved(picture(at)) for at, name in enumerate(names)})
    memory.pipe(f"{root}/day/.hidden/x.png", b"")
    memory.pipe(f"{root}/l.csv", "".join(f"day/{name},{name[:3]}\n" for name in names).encode())
    for source in (f"{root}/day", f"{root}/l.csv"):
        assert len(list_files(command("predict", source, "--json"))) == 6
        assert json.loads(command("replay", source, "--json", "-").stdout)["overall"]["images"] == 6
        adapter = acclimate.Adapter(
            **tiny, precision="fp32", reference=source, check_reference=False
        )
        assert adapter.model().reference.images == 6
    assert "cannot be read" in command("predict", f"{root}/none.png", code=1).stderr
    with pytest.raises(acclimate.SettingError, match="Cannot open nowhere://host/a"):
        command("replay", "nowhere://user:secret@host/a")


def test_a_video_is_its_frames(command, tmp_path):
    writer = cv2.VideoWriter(
        video := str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (96, 64)
    )
    for seed in range(20):
        writer.write(np.asarray(picture(seed))[..., ::-1].copy())
    writer.release()
    picture(5).save(still := tmp_path / "5.png")
    lines = command("predict", still, video, "--json", "--fps", 2).stdout.splitlines()
    ids = {each["file"]: each["id"] for each in map(json.loads, lines)}
    assert list(ids)[1:] == [f"{video}#{number}" for number in (0, 5, 10, 15)]
    assert ids[f"{video}#5"] == ids[str(still)]
    assert json.loads(command("replay", video, "--json", "-").stdout)["overall"]["images"] == 20
    Path(video).write_text("no video")
    assert "cannot be opened as a video" in command("predict", video, code=1).stderr


def test_a_job_resumes_where_it_was_killed(command, labelled_folder, server, tmp_path):
    line = ["predict", labelled_folder, "--out", out := tmp_path / "out.jsonl", "--stream"]
    command(*line, "first run")
    whole = out.read_bytes().splitlines(keepends=True)
    posted = [json.loads(each)["file"] for each in whole]
    assert posted != sorted(posted) == sorted(map(str, labelled_folder.glob("*/*")))
    out.write_bytes(b"".join(whole[:5]) + whole[5][:40])
    command(*line, "second run")
    assert [json.loads(each)["file"] for each in out.read_bytes().splitlines()] == posted
    assert server.get("/streams/second run").json()["images"] == 7
    out.write_text("my notes")
    with pytest.raises(acclimate.SettingError, match="give another --out"):
        command(*line, "third run")
    assert out.read_text() == "my notes"


def test_a_bundle_serves_with_the_hub_cut_off(tiny, labelled_folder, tmp_path):
    flags = [
        "--model",
        "test_resnet.r160_in1k",
        "--generic",
        tiny["generic"],
        "--precision",
        "fp32",
    ]
    made = run("bundle", tmp_path / "made", *flags, "--no-packages")
    assert made.returncode == 0, made.stderr
    script = (tmp_path / "made").rename(tmp_path / "moved") / "acclimate"
    cut_off = {"HF_HOME": str(tmp_path / "empty"), "HF_ENDPOINT": "http://127.0.0.1:9"}
    cut_off["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert tiny["generic"] not in script.read_text()
    with serving(program=[script], env=cut_off) as server:
        assert "test_resnet.r160_in1k" in server.banner
        assert server.post("/predict", files=files(1)).is_success
