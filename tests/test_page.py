"""The web page, in real Chromium."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.harness import save_random_model, serving, wait_until
from tests.helpers import files, find_program, picture

MARKUP = "<img src=x onerror=alert(1)>"
KEY = "schlüssel"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    """With a key and thumbnails, and with markup for a class's name."""
    model = save_random_model("test_resnet", tmp_path_factory.mktemp("model"), ["cat", MARKUP])
    flags = "--model", model, "--generic", tiny["generic"], "--precision", "fp32", "--thumbnails"
    with serving(*flags, env={"ACCLIMATE_API_KEY": KEY}) as server:
        server.headers = {b"authorization": f"Bearer {KEY}".encode()}
        yield server


@pytest.fixture
def page():
    """A test fails on a script's error, on an alert, and on any request to another host."""
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium")).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        local = ("http://127.0.0.1:", "blob:", "data:")
        page.on("request", lambda sent: sent.url.startswith(local) or faults.append(sent.url))
        yield page
    assert faults == []


def open_stream(page, server, name):
    page.goto(f"{server.base_url}/#streams/{quote(name, safe='')}")
    page.get_by_label("API key", exact=True).fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_folder_is_answered_corrupted_and_shown_from_the_browsers_own_copy(
    page, server, labelled_folder
):
    (labelled_folder / "dog" / "broken.jpg").write_text("<html>")
    (labelled_folder / "dog" / "notes.txt").write_text("not an image")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(str(server.base_url))
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").press("Enter")
    chooser.value.set_files(labelled_folder)
    pictures = page.locator("#cards > li > img[src^='blob:']")
    expect(pictures).to_have_count(12)
    expect(page.locator("#cards")).to_contain_text("not a JPEG")
    expect(page.locator("#trial-tiles")).to_contain_text("on 12 images")
    stream = page.get_by_role("link", name="Open its stream").get_attribute("href")[1:]
    assert fits_its_width(page)

    # Other pixels are other images to the server.
    page.get_by_role("slider").press("ArrowRight")
    for kind, size in (("Noise", 24), ("Blur", 36), ("Haze", 48)):
        if kind != "Noise":
            page.get_by_role("combobox", name="Corruption").select_option(kind)
        expect(page.get_by_role("progressbar")).to_be_hidden()
        assert server.get(stream).json()["bank_size"] == size

    page.get_by_role("link", name="Open its stream").click()
    expect(page.locator("#suggestions img[src^='blob:']")).to_have_count(5)
    assert fits_its_width(page)
    page.get_by_role("link", name="Try it").click()
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        page.get_by_role("button", name="Start over").click()
    assert server.get(stream).status_code == 404


def test_dropped_files_show_the_neighbours_that_decided(page, server):
    page.goto(str(server.base_url))
    expect(page.get_by_role("button", name="Choose images")).to_be_visible()
    drop = """async (colours) => {
        const dataTransfer = new DataTransfer();
        for (const fillStyle of colours) {
            const context = new OffscreenCanvas(40, 40).getContext("2d");
            context.fillStyle = fillStyle;
            context.fillRect(0, 0, 30, 30);
            dataTransfer.items.add(new File([await context.canvas.convertToBlob()], "a.png"));
        }
        dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    page.evaluate(drop, ["red", "blue"])
    expect(page.locator("#cards > li > img")).to_have_count(2)
    stream = page.get_by_role("link", name="Open its stream").get_attribute("href")[1:]
    server.put(stream, json={"method": "knn"})
    page.evaluate(drop, ["green"])
    expect(page.locator(".neighbours img[src^='blob:']")).to_have_count(3)
    page.goto(f"{server.base_url}/health/live")
    wait_until(lambda: server.get(stream).status_code == 404)


def test_it_asks_for_the_key_until_it_is_right(page, keyed):
    page.goto(str(keyed.base_url))
    for typed, note in (("wrong", "until this tab closes"), (f" {KEY} ", "refused")):
        expect(page.get_by_role("dialog")).to_contain_text(note)
        page.keyboard.type(typed)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("2 classes")
    page.reload()
    expect(page.locator("#model")).to_contain_text("2 classes")


def test_a_stream_is_charted_live_and_its_names_stay_text(page, keyed):
    name = f"{MARKUP} a/b?"
    keyed.post("/predict", params={"stream": name}, files=files(*range(40)))
    open_stream(page, keyed, name)
    expect(page.locator("#map circle")).not_to_have_count(0)
    keyed.post("/predict", params={"stream": name}, files=files(*range(40, 90)))
    for chart in ("drift", "changed"):
        expect(page.locator(f"#{chart}-chart")).to_contain_text("90 images")
    expect(page.locator("#stream-tiles")).to_contain_text("give a reference set")
    expect(page.locator("#stream-list")).to_contain_text(name)

    card = page.locator("#suggestions > li").first
    expect(card.locator("img[src^='blob:']")).to_be_visible()
    card.get_by_role("button").first.click()
    expect(page.locator("#stream-tiles")).to_contain_text("measured on 1 label")
    page.keyboard.press("Enter")
    card.get_by_label("Another class").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(card).to_contain_text(f"✓ {MARKUP}")
    assert page.locator("img[src=x]").count() == 0


def test_the_controls_work_by_keyboard(page, keyed):
    keyed.post("/predict?stream=door", files=files(1, 2))
    open_stream(page, keyed, "door")
    page.locator("#mode").focus()
    for key in ("End", "Tab", "ArrowDown", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#stream-facts")).to_contain_text("Shadow")
    info = keyed.get("/streams/door").json()
    assert (info["shadow"], info["learner"], info["bank_size"]) == (True, "pstarc", 2)

    page.locator("#server-mode").press("End")
    with page.expect_response(lambda response: response.request.method == "PUT"):
        page.get_by_role("button", name="Switch").press("Enter")
    assert keyed.get("/settings").json()["shadow"]

    page.get_by_role("button", name="Forget").press("Enter")
    page.keyboard.press("Escape")
    assert keyed.get("/streams/door").is_success
    page.get_by_role("button", name="Forget").press("Enter")
    page.get_by_role("button", name="Forget it").press("Enter")
    expect(page.locator("#stream-list")).not_to_contain_text("door")
    assert keyed.get("/streams/door").status_code == 404


def test_applying_one_setting_leaves_what_someone_else_has_set_meanwhile(page, keyed):
    keyed.put("/streams/both", json={"shadow": False})
    open_stream(page, keyed, "both")
    page.locator("#learner").select_option("tent")
    keyed.put("/streams/both", json={"shadow": True})
    with page.expect_response(lambda response: response.request.method == "PUT"):
        page.get_by_role("button", name="Apply").click()
    info = keyed.get("/streams/both").json()
    assert (info["own_shadow"], info["learner"]) == (True, "tent")


def test_a_frozen_camera_is_pointed_out(page, keyed):
    for seeds in (range(40), [1] * 40):
        keyed.post("/predict?stream=frozen", files=files(*seeds))
    open_stream(page, keyed, "frozen")
    expect(page.locator("#stream-facts")).to_contain_text("100% of the latest images are repeats")


def test_a_trial_outlasts_a_server_that_is_briefly_unavailable(page, server, labelled_folder):
    refusal = {"status": 503, "headers": {"Retry-After": "1"}, "json": {"detail": "Not now."}}
    page.route("**/predict?*", lambda route: route.fulfill(**refusal), times=1)
    page.goto(str(server.base_url))
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(labelled_folder)
    expect(page.locator("#cards > li > img")).to_have_count(12)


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
