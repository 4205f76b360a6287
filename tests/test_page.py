"""The web page, in real Chromium: trying images, watching streams, and labelling."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.harness import save_random_model, serving, wait_until
from tests.helpers import CLASSES, files, find_program, picture, saved
from tests.toy import clustered

MARKUP = "<img src=x onerror=alert(1)>"
KEY = "schlüssel"
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


@pytest.fixture
def page(browser):
    """A test fails on a script's error, on an alert, and on any request to another host."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        local = ("http://127.0.0.1:", "blob:", "data:")
        page.on("request", lambda sent: sent.url.startswith(local) or faults.append(sent.url))
        yield page
    assert faults == []


def open_stream(page, server, name):
    page.goto(f"{server.base_url}/#streams/{quote(name, safe='')}")
    expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
    expect(page.locator("#stream-body")).to_be_visible()


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def write_classes(folder, seeds):
    for seed, image in zip(seeds, clustered(seeds), strict=True):
        (path := folder / CLASSES[seed % 3] / str(seed % 2) / f"{seed}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        image.save(path, quality=95)
    return folder


@pytest.fixture(scope="module")
def shown(toy, tmp_path_factory):
    """It adapts, and has a reference and thumbnails."""
    reference = write_classes(tmp_path_factory.mktemp("reference"), range(2000, 2060))
    flags = "--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"
    with serving(
        *flags, "--thumbnails", "--reference", reference, "--no-check-reference"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    """With a key, with many classes, with two of one name, and with markup for another."""
    names = ["crane", MARKUP, "crane", *(f"bird {number}" for number in range(40))]
    model = save_random_model("test_resnet", tmp_path_factory.mktemp("model"), names)
    flags = "--model", model, "--generic", tiny["generic"], "--precision", "fp32"
    with serving(*flags, env={"ACCLIMATE_API_KEY": KEY}) as server:
        server.headers = {b"authorization": f"Bearer {KEY}".encode()}
        yield server


@pytest.fixture
def signed_in(page):
    page.add_init_script(f"sessionStorage.setItem('key', '{KEY}')")
    return page


def post(server, stream, images, names=None):
    names = names or ["blob"] * len(images)
    form = [("images", (str(name), saved(each))) for name, each in zip(names, images, strict=True)]
    return server.post("/predict", params={"stream": stream}, files=form).raise_for_status().json()


def try_folder(page, server, folder):
    page.goto(str(server.base_url))
    expect(page.locator("#model")).to_contain_text("classes")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").press("Enter")
    chooser.value.set_files(folder)
    return page.locator("#cards > li")


def find_trial(page):
    return page.get_by_role("link", name="Open its stream").get_attribute("href")[1:]


def read_tiles(page, cards):
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.locator("#cards > li")).to_have_count(cards)
    return page.locator("#trial-tiles").inner_text()


def test_a_real_folder_is_scored_by_its_first_subfolders_and_all_else_is_listed(
    page, shown, tmp_path
):
    folder = write_classes(tmp_path / "day", range(12))
    (folder / "Dog/notes.txt").write_text("not an image")
    (folder / "Dog/no-extension").write_bytes(saved(*clustered([13]), "JPEG"))
    (folder / "misc").mkdir()
    picture().save(folder / "misc/x.png")
    page.set_viewport_size(PHONE)
    cards = try_folder(page, shown, folder)
    assert "accuracy on 13 images" in read_tiles(page, 14)
    expect(cards.filter(has_text="day/Dog/0/4.jpg")).to_contain_text("Its folder says: Dog")
    expect(cards.filter(has_text="day/misc/x.png")).to_contain_text("No class given")
    expect(page.locator("#skipped li")).to_have_text(
        [re.compile(r"day/Dog/notes.txt.*not a JPEG"), re.compile(r"day/misc/.*matches none")]
    )
    assert fits_its_width(page)


def test_numbered_folders_are_classes_only_if_the_user_says_so(page, shown, tmp_path):
    for number in (1, 2):
        (folder := tmp_path / "cams" / str(number)).mkdir(parents=True)
        picture(number).save(folder / "a.png")
    try_folder(page, shown, tmp_path / "cams")
    assert "accuracy on" not in read_tiles(page, 2)
    page.get_by_label("Subfolders are classes").check()
    assert "accuracy on 2 images" in read_tiles(page, 2)


def test_heic_and_tiff_are_shown_corrupted_and_scored(page, shown, tmp_path):
    (folder := tmp_path / "day/cat").mkdir(parents=True)
    (folder / "a.heic").write_bytes(saved(picture(1), "HEIF"))
    picture(2).save(folder / "b.tiff")
    Image.fromarray(np.asarray(picture(3).convert("L"), np.uint16) * 257).save(folder / "c.png")
    cards, seen = try_folder(page, shown, folder.parent), set()
    for kind in (None, "Noise", "Blur", "Haze"):
        if kind == "Noise":
            page.get_by_role("slider").press("ArrowRight")
        elif kind:
            page.get_by_role("combobox", name="Corruption").select_option(kind)

        def is_new():
            reply = shown.get("/images", params={"stream": find_trial(page).split("/")[1]}).json()
            return len(
                ids := {each["id"] for each in reply.get("images", [])} - seen
            ) == 3 and not seen.update(ids)

        wait_until(is_new)
        assert "accuracy on 3 images" in read_tiles(page, 3)
        for image in cards.locator("img").all():
            expect(image).to_have_js_property("naturalWidth", 96)


def test_a_figure_is_the_same_however_it_was_reached_and_neighbours_can_be_judged(
    page, shown, tmp_path
):
    cards = try_folder(page, shown, write_classes(tmp_path / "day", range(90)))
    first = read_tiles(page, 90)
    assert 0 < page.locator("#cards .changed").count() < 90
    for key in ("ArrowRight", "ArrowLeft"):
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            page.get_by_role("slider").press(key)
        assert (read_tiles(page, 90) == first) == (key == "ArrowLeft")

    cards.get_by_role("button", name="neighbours").last.click()
    neighbour = page.locator("#neighbours > li").nth(1)
    expect(neighbour).to_contain_text(re.compile("Its folder says.*of the weight", re.DOTALL))
    assert neighbour.locator("img").bounding_box()["width"] > 150


def test_a_failure_stays_on_the_page_until_a_retry_works(page, shown, labelled_folder):
    page.route("**/model?*", lambda route: route.abort(), times=1)
    page.goto(str(shown.base_url))
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    click(page, "Try again")
    expect(page.locator("#model")).to_contain_text("3 classes")

    busy = {"status": 503, "headers": {"Retry-After": "1"}, "json": {"detail": "Not now."}}
    page.route("**/predict?*", lambda r: r.fulfill(status=500, json={"detail": "Broken."}), times=1)
    page.route("**/predict?*", lambda route: route.fulfill(**busy), times=1)
    page.locator("#folder").set_input_files(labelled_folder)
    expect(page.get_by_role("alert")).to_contain_text("Broken.")
    expect(page.get_by_role("progressbar")).to_be_hidden()
    click(page, "Try again")
    assert "accuracy on 12 images" in read_tiles(page, 12)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_each_tab_has_its_own_trial_and_starting_over_hides_nothing(page, shown, labelled_folder):
    try_folder(page, shown, labelled_folder)
    read_tiles(page, 12)
    # Like a copied tab, one that a page opens gets a copy of its storage.
    with page.expect_popup() as opened:
        page.evaluate("open(location.href)")
    try_folder(copy := opened.value, shown, labelled_folder)
    read_tiles(copy, 12)
    copied = find_trial(copy)
    copy.goto(f"{shown.base_url}/health/live")
    wait_until(lambda: shown.get(copied).status_code == 404)
    assert shown.get(find_trial(page)).json()["images"] == 12

    page.get_by_label("Only changed answers").check()
    stream = find_trial(page)
    click(page, "Start over")
    wait_until(lambda: shown.get(stream).status_code == 404)
    page.evaluate("""async () => {
        const dataTransfer = new DataTransfer();
        const context = new OffscreenCanvas(40, 40).getContext("2d");
        dataTransfer.items.add(new File([await context.canvas.convertToBlob()], "a.png"));
        dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }""")
    expect(page.locator("#cards > li")).to_be_visible()


def test_the_camera_that_changed_comes_first_and_is_shown_beside_the_reference(page, shown):
    for number in range(3):
        post(shown, f"camera {number}", clustered(range(96 if number else 128)))
    post(shown, "camera 2", [each.rotate(180) for each in clustered(range(200, 296))])
    post(shown, "camera 2", stranger := [picture(7)], ["stranger"])
    shown.post(
        "/feedback?stream=camera 2", json={"labels": [{"name": "stranger", "label": "unknown"}]}
    )
    post(shown, "camera 2", stranger)
    page.set_viewport_size(PHONE)
    page.goto(f"{shown.base_url}/#streams")
    page.get_by_label("Find a stream").fill("camera")
    rows = page.locator("#stream-list a")
    expect(rows).to_have_text([re.compile(f"camera {number}") for number in (2, 0, 1)])
    expect(rows.first).to_contain_text(re.compile(r" since \w"))
    expect(page.locator("#list-note")).to_contain_text("1 needs attention")
    assert fits_its_width(page)

    # A click that spans a refresh still counts.
    rows.first.hover()
    page.mouse.down()
    with page.expect_response("**/streams?*"):
        pass
    page.wait_for_timeout(200)
    page.mouse.up()
    expect(page.get_by_role("heading", name="camera 2")).to_be_visible()
    for gallery in ("latest", "reference"):
        expect(page.locator(f"#{gallery} img[src^='blob:']")).to_have_count(12)
    expect(page.locator("#unfamiliar img").first).to_be_visible()
    expect(page.locator("#classes")).to_contain_text("Dog")
    expect(page.locator("#map circle")).not_to_have_count(0)
    page.locator("#drift-chart .u-over").hover()
    expect(page.locator("#drift-chart .u-legend")).to_contain_text(re.compile(r"image \d+"))
    assert fits_its_width(page)
    assert "source" not in page.locator("body").inner_text().lower()


def test_an_audit_by_keyboard_ends_in_a_verdict_and_the_switch_to_live(page, shown):
    shown.put("/streams/audited", json={"shadow": True})
    for start in range(0, 192, 32):
        post(shown, "audited", clustered(seeds := range(start, start + 32)), list(seeds))
    open_stream(page, shown, "audited")
    page.get_by_role("button", name="Audit 30 images").press("Enter")
    title = page.locator("#labeller-title")
    for number in range(1, 31):
        expect(title).to_contain_text(f"Image {number} of 30")
        page.keyboard.press(str(int(page.locator("#to-label figcaption").inner_text()) % 3 + 1))
    expect(page.locator("#labeller-note")).to_contain_text("Yes: +")
    page.locator("#ending").get_by_role("button", name="Go live").press("Enter")
    expect(page.locator("#badges")).to_contain_text("live")
    info = shown.get("/streams/audited").json()
    assert (info["shadow"], info["measured_accuracy"]["gain"]["audit_labels"]) == (False, 30)


def test_a_label_is_set_once_and_can_be_found_changed_and_withdrawn(signed_in, keyed):
    def list_labels():
        return [
            each["label"]
            for each in keyed.get("/feedback", params={"stream": name}).json()["labels"]
        ]

    page, name = signed_in, f"{MARKUP} a/b?"
    post(keyed, name, [picture(seed) for seed in range(4)], [f"part {n}" for n in range(4)])
    open_stream(page, keyed, name)
    click(page, "Label the most useful images")
    title, choices = page.locator("#labeller-title"), page.locator("#choices button")
    expect(page.locator("#to-label")).to_contain_text("part")
    choices.first.dblclick(delay=100)
    expect(title).to_contain_text("Image 2 of")
    assert len(list_labels()) == 1
    page.keyboard.press("ArrowRight")
    expect(title).to_contain_text("Image 3 of")
    page.keyboard.type("/crane\n")
    expect(choices).to_have_text([re.compile("class 0"), re.compile("class 2")])
    page.keyboard.press("2")
    expect(title).to_contain_text("Image 4 of")
    assert 2 in list_labels()
    page.keyboard.press("Escape")

    row = page.locator("#labels > li").filter(has_text="crane (class 2)").first
    row.get_by_role("button", name="Change").click()
    page.keyboard.type(f"/{MARKUP}\n")
    expect(title).to_contain_text("1 label given")
    page.keyboard.press("Escape")
    row = page.locator("#labels > li").filter(has_text=MARKUP).first
    row.get_by_role("button", name="Withdraw").click()
    expect(page.locator("#labels > li")).to_have_count(1)
    assert len(list_labels()) == 1
    assert page.locator("img[src=x]").count() == 0


def test_images_that_nobody_could_identify_are_not_offered(signed_in, keyed):
    post(keyed, "nameless", [picture(seed) for seed in range(4)])
    open_stream(signed_in, keyed, "nameless")
    click(signed_in, "Label the most useful images")
    expect(signed_in.locator("#labeller-note")).to_contain_text("--thumbnails")
    expect(signed_in.locator("#question-box")).to_be_hidden()


def test_it_asks_for_the_key_until_it_is_right(page, keyed):
    page.goto(str(keyed.base_url))
    for typed, note in (("wrong", "until this tab closes"), (f" {KEY} ", "refused")):
        expect(page.get_by_role("dialog")).to_contain_text(note)
        page.keyboard.type(typed)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("43 classes")
    page.reload()
    expect(page.locator("#model")).to_contain_text("43 classes")


def test_the_controls_work_by_keyboard(signed_in, keyed):
    page = signed_in
    keyed.post("/predict?stream=door", files=files(1, 2))
    open_stream(page, keyed, "door")
    page.locator("#mode").focus()
    for key in ("End", "Tab", "ArrowDown", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#badges")).to_contain_text("shadow")
    info = keyed.get("/streams/door").json()
    assert (info["shadow"], info["learner"], info["bank_size"]) == (True, "pstarc", 2)

    page.get_by_role("button", name="Forget this stream").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("ends its shadow mode")
    page.keyboard.press("Escape")
    assert keyed.get("/streams/door").is_success
    page.get_by_role("button", name="Forget this stream").press("Enter")
    page.get_by_role("button", name="Forget it").press("Enter")
    expect(page.get_by_role("heading", name="Streams")).to_be_visible()
    assert keyed.get("/streams/door").status_code == 404

    expect(page.locator("#list-note")).not_to_be_empty()
    page.locator("#server-mode").press("End")
    with page.expect_response(lambda response: response.request.method == "PUT"):
        page.get_by_role("button", name="Switch").press("Enter")
    assert keyed.get("/settings").json()["shadow"]
    keyed.put("/settings", json={"shadow": False})


def test_classes_and_costs_are_edited_and_what_others_set_is_left(signed_in, keyed):
    page = signed_in
    keyed.put("/streams/both", json={"shadow": False, "costs": {"bird 1": 2}})
    open_stream(page, keyed, "both")
    page.get_by_text("Classes, priors and costs").click()
    expect(page.get_by_label("Cost: bird 1")).to_have_value("2")
    page.get_by_label("Add a class").select_option(label="crane (class 2)")
    for name in ("bird 1", "crane (class 2)"):
        page.get_by_label(f"Can occur: {name}").check()
    page.get_by_label("Cost: crane").fill("5")
    keyed.put("/streams/both", json={"shadow": True})
    with page.expect_response(lambda response: response.request.method == "PUT"):
        click(page, "Apply")
    info = keyed.get("/streams/both").json()
    assert (info["own_shadow"], info["classes"]) == (True, ["2", "bird 1"])
    assert info["costs"] == {"2": 5, "bird 1": 2}


def test_a_stuck_camera_and_a_learner_that_is_held_back_are_pointed_out(page, shown):
    shown.put("/streams/stuck", json={"learner": "tent", "step_images": 20, "learning_rate": 1e-9})
    for seeds in (range(40), [1] * 40):
        post(shown, "stuck", clustered(seeds))
    open_stream(page, shown, "stuck")
    expect(page.locator("#badges")).to_contain_text("Repeating images since")
    expect(page.locator("#learner-note")).to_contain_text("held back by the guard")


def test_it_never_shows_or_makes_another_stream_than_the_one_asked_for(signed_in, keyed):
    page, facts = signed_in, signed_in.locator("#stream-facts")
    for name in ("50%", "..", "gone"):
        post(keyed, name, [picture()])
    page.goto(f"{keyed.base_url}/#streams/50%")
    expect(page.locator("#stream-name")).to_have_text("50%")
    expect(page.locator("#stream-body")).to_be_visible()
    open_stream(page, keyed, "..")
    page.goto(f"{keyed.base_url}/#streams/unheard-of")
    expect(facts).to_contain_text("no stream of this name")
    expect(page.get_by_role("button", name="Forget this stream")).to_be_hidden()

    open_stream(page, keyed, "gone")
    page.locator("#learner").select_option("tent")
    page.route(
        "**/stream?*",
        lambda r: (r.request.method == "PUT" and keyed.delete("/streams/gone"), r.continue_()),
    )
    click(page, "Apply")
    expect(page.get_by_role("alert")).to_contain_text("no stream named")
    assert keyed.get("/streams/gone").status_code == 404


@pytest.fixture
def proxy(server):
    """Serves the server under /team/acclimate, and tells it nothing of that."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix("/team/acclimate")
            reply = httpx.Response(404)
            if path != self.path:
                reply = server.request(
                    self.command, path, content=body, headers=self.headers.items()
                )
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as host:
        threading.Thread(target=host.serve_forever).start()
        yield f"http://127.0.0.1:{host.server_port}/team/acclimate"
        host.shutdown()


@pytest.mark.parametrize("has_prefix", [False, True])
def test_a_file_can_be_uploaded_from_the_api_docs(page, server, proxy, has_prefix, tmp_path):
    picture().save(tmp_path / "photo.jpg")
    page.goto(f"{proxy if has_prefix else server.base_url}/docs")
    page.locator("[data-path='/predict']").click()
    page.locator("input[type=file]").first.set_input_files(tmp_path / "photo.jpg")
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("class_index")
