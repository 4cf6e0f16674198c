"""The page at /, in headless Chromium: against real servers, and against scripted answers for rare states."""

import contextlib
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from servers import decode_image
from support import SQUARE, levels
from system_packages import require_program

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
GENERATIONS, CHAT = "**/v1/images/generations", "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><marquee>" + "wide" * 40 + "</marquee>"
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}
SMALL = {"shape": "80x48", "num_inference_steps": 2, "partial_images": 0}

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium", "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, url, viewport):
    """Yield the page. Whatever a test does, it stays within its address, its content policy and the screen."""
    with browser.new_context(viewport=viewport) as context:
        page, urls, problems = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept() if "Delete" in dialog.message else problems.append(dialog))
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    assert [other for other in urls if not other.startswith((url, "blob:", "data:"))] == []
    assert problems == []


@pytest.fixture
def page(browser, server):
    """The built-in model's page, on a phone."""
    with opened(browser, server.url, PHONE) as page:
        expect(page.locator("#generate")).to_be_enabled()
        yield page


@pytest.fixture
def z_page(browser, z_server, request):
    """Z-Image's page, under its root path and with its key. It is on a desktop, unless a parameter gives the screen."""
    with opened(browser, f"{z_server.url}/paint", getattr(request, "param", DESKTOP)) as page:
        enter_key(page, "secret")
        expect(page.locator("#generate")).to_be_enabled()
        yield page


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def fill(page, prompt, **settings):
    page.fill("#prompt", prompt)
    page.evaluate("document.getElementById('settings').open = true")
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))


def submit(page):
    """Press Ctrl+Enter, wait for the end, and return the first request that was sent."""
    with page.expect_request(GENERATIONS) as sent:
        page.press("#prompt", "Control+Enter")
    expect(page.locator("#cancel")).to_be_disabled()
    return sent.value.post_data_json


def download(page):
    """Return the name and the content of the image on show."""
    with page.expect_download() as started:
        page.click("#download")
    return started.value.suggested_filename, Image.open(io.BytesIO(started.value.path().read_bytes()))


def give(page, how, name, content=None, kind="image/png"):
    """Drop or paste a file."""
    script = """([how, name, type, bytes]) => {
        const data = new DataTransfer(), Kind = how === "drop" ? DragEvent : ClipboardEvent;
        data.items.add(new File([new Uint8Array(bytes)], name, { type }));
        document.body.dispatchEvent(new Kind(how, { dataTransfer: data, clipboardData: data, bubbles: true }));
    }"""
    page.evaluate(script, [how, name, kind, list(content or SQUARE.read_bytes())])


def png(size, mode="1", color=0):
    Image.new(mode, size, color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def stream(*events):
    return ": alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def test_work_continues_from_the_image_on_show(page):
    seed = 2**53 + 1
    fill(page, f"a red circle {MARKUP[:37]}", seed=seed, num_inference_steps=2, partial_images=1)
    expect(page.locator("[name=negative_prompt], #adapters")).to_have_count(2)
    expect(page.locator("[name=negative_prompt]:visible, #adapters:visible")).to_have_count(0)
    page.evaluate("""() => {
        const image = document.getElementById("image");
        window.shown = [];
        new MutationObserver(() => shown.push([image.alt, document.getElementById("text").textContent]))
            .observe(image, { attributeFilter: ["src"] });
    }""")
    assert set(submit(page)) == {"prompt", "seed", "num_inference_steps", "partial_images", "stream", "embed_record"}
    first, reasoning = page.evaluate("shown[0]")
    assert (first, "circle" in reasoning, "think>" in reasoning) == ("Preview", True, False)
    expect(page.locator(".caption, #said")).to_have_text([f"a red circle {MARKUP[:37]}"] * 2)
    expect(page.locator(".warning").first).to_be_visible()  # of the unknown words
    expect(page.locator("marquee")).to_have_count(0)
    _, original = download(page)
    assert json.loads(original.info["diptych"])["seed"] == seed

    fill(page, "make it green", seed=7, num_inference_steps=1, partial_images=0)
    page.click("#edit")
    expect(page.locator("#prompt")).to_have_value("make it green")
    assert levels(decode_image(submit(page)["images"][0]), original) == 0
    expect(page.locator("#source, #badge")).to_have_text(["Editing the image on show", "Being edited"])
    _, edited = download(page)
    page.fill("#prompt", "describe the picture")
    with page.expect_request(CHAT) as asked:
        page.click("#ask")
    assert (
        levels(decode_image(asked.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"]), edited) == 0
    )
    expect(page.locator("#state")).to_have_text("Answered, about the image on show")
    expect(page.locator("#heading")).to_have_text("Answer")

    page.route(GENERATIONS, lambda route: route.abort())
    assert levels(decode_image(submit(page)["images"][0]), edited) == 0
    page.locator(".view").last.click()
    expect(page.locator("#text")).to_have_text(reasoning)
    assert levels(decode_image(submit(page)["images"][0]), original) == 0


def test_reuse_gives_the_same_image_of_a_batch(page):
    fill(page, "a circle", seed=3, n=2, num_inference_steps=1, partial_images=0)
    submit(page)
    name, second = download(page)
    fill(page, "a square", seed="", n=5, num_inference_steps=9)
    page.reload()
    page.locator(".reuse").first.click()
    expect(page.locator("#generate")).to_be_enabled()
    sent = submit(page)
    assert (sent["prompt"], sent["seed"], sent["num_inference_steps"]) == ("a circle", "4", 1)
    assert sent["reasoning"] == json.loads(second.info["diptych"])["reasoning"]
    other_name, again = download(page)
    assert (levels(again, second) <= 1, other_name != name) == (True, True)
    page.route(GENERATIONS, lambda route: route.abort())
    page.click("#vary")
    assert not {"seed", "reasoning", "size"} & submit(page).keys()


def test_a_reload_keeps_the_gallery_and_the_form_until_they_are_deleted(z_page):
    page = z_page
    fill(page, "a fox", **SMALL, n=2, seed=5)
    page.get_by_label("oil", exact=True).check()
    submit(page)
    page.click("#edit")
    page.fill("#prompt", "not sent yet")
    page.locator(".view").last.click()
    page.reload()
    expect(page.locator(".seed")).to_have_text(["Seed 6", "Seed 5"])
    expect(page.locator("#prompt")).to_have_value("not sent yet")
    expect(page.locator("#chosen")).to_have_text("80x48, seed 5, steps 2, images 2, oil")
    expect(page.locator("#source, #said")).to_have_text(["Editing the image on show", "a fox"])
    expect(page.locator("#used")).to_contain_text("Seed5Steps2")
    page.click("#delete")
    page.reload()
    expect(page.locator(".seed")).to_have_text(["Seed 6"])
    expect(page.locator("#editing")).to_be_hidden()
    page.click("#clear")
    page.reload()
    expect(page.locator("#generate")).to_be_enabled()
    expect(page.locator("#gallery li")).to_have_count(0)
    expect(page.locator("#prompt")).to_have_value("")


@pytest.mark.parametrize("z_page", [PHONE], indirect=True)
def test_cancel_keeps_finished_images_and_moves_no_button(z_page):
    page = z_page

    def third_is_endless(route):
        body = route.request.post_data_json
        slow = {"size": "256x256", "num_inference_steps": 200, "partial_images": 8} if body["seed"] == "3" else {}
        route.continue_(post_data=json.dumps(body | slow))

    def places():
        return page.evaluate("[...document.querySelectorAll('#buttons > *')].map((b) => [b.offsetLeft, b.offsetTop])")

    page.route(GENERATIONS, third_is_endless)
    fill(page, "a fox", **SMALL, n=3, seed=1)
    before = places()
    page.click("#generate")
    expect(page.locator("#draft")).to_be_visible()
    expect(page.locator(".seed")).to_have_text(["Seed 2", "Seed 1"])
    assert places() == before
    with page.expect_event("requestfailed"):
        page.dblclick("#cancel")
    expect(page.locator("#state")).to_contain_text("Cancelled. On show: Seed 2")
    expect(page.locator("#image")).to_have_attribute("alt", "a fox")
    expect(page.locator("#draft")).to_be_hidden()
    expect(page.locator("#gallery li")).to_have_count(2)
    expect(page.locator("#messages p")).to_have_count(0)
    assert places() == before


@pytest.mark.parametrize("z_page", [PHONE, DESKTOP], indirect=True)
def test_a_mask_strength_and_adapters(z_page):
    page = z_page
    expect(page.locator("#ask")).to_be_hidden()
    fill(page, "a fox", num_inference_steps=2, partial_images=0)
    expect(page.locator("[name=negative_prompt]")).to_be_disabled()  # Turbo has no guidance by default
    fill(page, "a fox", guidance_scale=2, negative_prompt="blur")
    for name in ("ink", "oil"):
        page.get_by_label(name, exact=True).check()
    page.get_by_label("Scale of oil").fill("0.5")
    give(page, "drop", "first.png")
    give(page, "drop", "gray.png", png((128, 64), "L", 90))  # the model reads one image, so this replaces it
    expect(page.locator("#inputs img:visible")).to_have_attribute("alt", "gray.png")
    page.fill("#slider", "0.75")

    page.click("#brush")
    easel = page.locator("#easel canvas")
    box = easel.bounding_box()

    def at(x, y):
        return {"x": x * box["width"] / 128, "y": y * box["height"] / 64}

    easel.drag_to(easel, source_position=at(20, 16), target_position=at(20, 48))
    easel.click(position=at(100, 32))
    page.click("#erase")
    page.fill("#width", "30")
    easel.click(position=at(100, 32))
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#inputs .mask")).to_be_visible()
    if page.viewport_size == DESKTOP:
        expect(page.locator("#cancel")).to_be_in_viewport()  # although the form is now taller than the window

    sent = submit(page)
    assert (sent["strength"], sent["lora"], sent["lora_scale"]) == (0.75, ["ink", "oil"], [1, 0.5])
    mask, result = np.asarray(decode_image(sent["mask"])), np.asarray(download(page)[1])
    assert (mask.shape, mask[16:48, 20].min(), mask[:, 30:].max()) == ((64, 128, 3), 255, 0)
    assert ((result[:, 46:] == 90).all(), (result[16:48, 20] == 90).all()) == (True, False)
    expect(page.locator("#used")).to_contain_text("Strength0.75Negative promptblurModelzAdaptersink × 1, oil × 0.5")
    expect(page.locator("#inputs .mask")).to_be_hidden()  # it belonged to the image before
    page.click("#reuse")
    expect(page.locator("#inputs .mask")).to_be_visible()


def test_a_file_that_cannot_be_used_is_refused_at_once_by_name(page):
    svg = b"<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/>"
    for name, content, kind, reason in [
        ("notes.txt", b"text", "text/plain", "it is damaged, or not a PNG"),
        ("cut.png", SQUARE.read_bytes()[:30], "image/png", "it is damaged"),
        ("logo.svg", svg, "image/svg+xml", "it is damaged, or not a PNG"),
        ("IMG_1.HEIC", b"\0\0\0\x18ftypheic", "", "this browser cannot open HEIC"),
        ("strip.png", png((650, 10)), "image/png", "it is 650 × 10, too narrow"),
    ]:
        give(page, "drop", name, content, kind)
        expect(page.locator("#messages")).to_contain_text(f"{name} cannot be used: {reason}")
        expect(page.locator("#messages p")).to_be_in_viewport()
    expect(page.locator("#inputs li")).to_have_count(0)
    give(page, "paste", "pasted.png")
    page.get_by_role("button", name="Remove pasted.png").click()
    with page.expect_file_chooser() as chooser:
        page.click("#choose")
    files = [{"name": f"{number}.png", "mimeType": "image/png", "buffer": png((9, 9))} for number in range(1, 5)]
    chooser.value.set_files(files)
    expect(page.locator("#messages span")).to_have_text("4.png cannot be used: the limit on input images is 3.")
    expect(page.locator("#inputs li")).to_have_count(3)


def test_failures_are_plain_and_markup_stays_text(page):
    error, delta = {"error": {"message": MARKUP}}, {"type": "ar_delta", "delta": MARKUP}
    busy, dead = ({"error": {"message": "raise --a-flag", "code": code}} for code in ("queue_full", "unavailable"))
    fill(page, "a red circle", shape="16 : 9")
    page.route("**/health", lambda route: None)  # or its next answer would remove a message about the server
    for answer, message in [
        ({"status": 400, "json": error}, MARKUP),
        ({"status": 429, "json": busy}, "The server was too busy"),
        ({"status": 413, "body": "Too large"}, "The server answered 413."),
        ({"body": stream(delta, {"type": "error"} | error)}, MARKUP),
        ({"status": 502, "body": "Bad Gateway"}, "The server stopped"),
        ({"body": stream(delta)}, "The server stopped"),
        ({"body": stream(delta, dead)}, "The server stopped"),
    ]:
        page.route(GENERATIONS, lambda route, _, answer=answer: route.fulfill(**answer))
        assert submit(page)["aspect_ratio"] == "16:9"
        expect(page.locator("#messages p")).to_contain_text(message)
        expect(page.locator("#messages p")).to_be_in_viewport()
        expect(page.locator("marquee")).to_have_count(0)
    expect(page.locator("#health")).to_have_text("The server is not answering.")
    expect(page.locator("#health")).to_be_in_viewport()
    page.route("**/health", lambda route: route.abort())
    expect(page.locator("#health")).to_have_text("The server cannot be reached.")
    page.unroute("**/health")
    expect(page.locator("#messages p")).to_have_count(0)
    expect(page.locator("#health")).to_be_hidden()
    expect(page.locator("#generate")).to_be_enabled()


@pytest.mark.parametrize("z_page", [PHONE], indirect=True)
def test_it_waits_for_the_model_and_asks_for_a_key(z_page):
    page = z_page
    page.route("**/health", lambda route: route.fulfill(status=503, json={"status": "loading"}))
    page.reload()
    expect(page.locator("#health")).to_have_text("The server is loading the model.")
    expect(page.locator("#generate")).to_be_disabled()
    page.unroute("**/health")
    expect(page.locator("#generate")).to_be_enabled()

    page.evaluate("sessionStorage.clear()")
    fill(page, "a fox", **SMALL)
    submit(page)
    expect(page.locator("#key")).to_be_in_viewport()
    enter_key(page, "\u20ac")  # no header can hold it
    assert page.evaluate("sessionStorage.getItem('key')") is None
    enter_key(page, "wrong")
    expect(page.locator("#refused")).to_be_visible()
    page.keyboard.press("Escape")
    page.click("#unlock")
    enter_key(page, "secret")
    expect(page.locator("#generate")).to_be_enabled()
    expect(page.locator("#login:visible, #unlock:visible, #messages p")).to_have_count(0)
