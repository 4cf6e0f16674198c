"""The page at /, in headless Chromium: against real servers, and against scripted answers for rare states."""

import base64
import contextlib
import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from servers import Server, decode_image
from support import SQUARE, levels
from system_packages import require_program

# This list replaces Playwright's own, so it repeats what keeps Chromium off the network and its input predictable.
DISABLED_FEATURES = [
    *("AimEnabled", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "LensOverlay", "MediaRouter"),
    *("NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"),
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "PaintHolding"),
    # Every new window would load these pages of Chromium's own, which take longer than ours.
    *("InitialWebUI", "SpareRendererForSitePerProcess", "WebUIOmniboxAimPopup", "WebUIOmniboxPopup"),
]
FLAGS = [
    f"--disable-features={','.join(DISABLED_FEATURES)}",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
GENERATIONS, CHAT = "**/v1/images/generations", "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><marquee>" + "wide" * 40 + "</marquee>"
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}
LANDSCAPE, WIDE_LANDSCAPE = {"width": 667, "height": 320}, {"width": 844, "height": 390}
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
        urls, problems = [], []
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        context.on("dialog", lambda dialog: dialog.accept() if "Delete" in dialog.message else problems.append(dialog))
        page = context.new_page()
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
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


def choose(page, button, name, content):
    with page.expect_file_chooser() as chooser:
        page.click(button)
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})
    expect(page.get_by_title(f"Show {name}")).to_be_visible()


def dab(page, x, y=0.5):
    """Paint a dot in the open mask dialog. Its place is given as shares of the image's sides."""
    easel = page.locator("#easel canvas")
    expect(easel).to_be_visible()
    box = easel.bounding_box()
    easel.click(position={"x": x * box["width"], "y": y * box["height"]})


def paint(page, x=0.25):
    page.click("#brush")
    dab(page, x)
    page.click("#done")


def dots(sent):
    """Return which of the places 0.25, 0.5 and 0.75 across its middle a request's mask repaints."""
    mask = decode_image(sent["mask"])
    return [x for x in (0.25, 0.5, 0.75) if mask.getpixel((x * mask.width, mask.height / 2)) == (255, 255, 255)]


def grays(urls):
    """Return the level of each of these plain gray images."""
    return [decode_image(url).getpixel((0, 0))[0] for url in urls]


def gray(level):
    return png((80, 48), "L", level)


def script_results(page, result=None):
    """Answer each request for an image at once, by default with one of gray level 200."""
    content = result or gray(200)
    seeds = itertools.count(1)

    def answer(route):
        seed = next(seeds)
        event = {"type": "image_generation.completed", "b64_json": base64.b64encode(content).decode(), "seed": seed}
        event["size"] = "{}x{}".format(*Image.open(io.BytesIO(content)).size)
        event |= {"settings": {"seed": seed}, "timings": {"total_seconds": 1}, "warnings": [], "text": "a thought"}
        route.fulfill(body=stream(event) + "data: [DONE]\n\n")

    page.context.route(GENERATIONS, answer)


def ask(page):
    """Press Ask, have it answered at once, and return the levels of the gray images that it was about."""
    reply = stream({"choices": [{"delta": {"content": "It is gray."}}]}) + "data: [DONE]\n\n"
    page.route(CHAT, lambda route: route.fulfill(body=reply))
    with page.expect_request(CHAT) as asked:
        page.click("#ask")
    expect(page.locator("#state")).to_contain_text("Answered")
    return grays(part["image_url"]["url"] for part in asked.value.post_data_json["messages"][0]["content"][:-1])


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
    page.click("#edit")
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
    expect(page.locator("#source, #said")).to_have_text(["Editing this image", "a fox"])
    expect(page.locator("#used")).to_contain_text("Seed5Steps2")
    page.click(".thumbnail")
    expect(page.locator("#source")).to_have_text("Editing the image on show")
    page.click("#delete")
    page.reload()
    expect(page.locator(".seed")).to_have_text(["Seed 5"])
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
    give(page, "drop", "gray.png", png((128, 64), "L", 90))
    expect(page.locator("#inputs img:visible")).to_have_attribute("alt", "gray.png")
    expect(page.locator("#add")).to_be_hidden()  # the model reads one image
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
    page.click("#edit")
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


def test_a_file_given_before_the_key_is_used_after_it(browser, z_server):
    with opened(browser, f"{z_server.url}/paint", PHONE) as page:
        expect(page.locator("#key")).to_be_visible()
        give(page, "paste", "early.png")
        expect(page.locator("#messages")).to_contain_text("not ready")
        enter_key(page, "secret")
        expect(page.get_by_title("Show early.png")).to_be_visible()
        expect(page.locator("#messages p")).to_have_count(0)


def test_edit_sends_what_was_given_just_before(page):
    script_results(page)
    page.fill("#prompt", "make it green")
    choose(page, "#choose", "old.png", gray(10))
    page.evaluate("""() => {
        const read = File.prototype.arrayBuffer;
        const submitted = new Promise((resolve) => document.getElementById("form").addEventListener("submit", resolve));
        File.prototype.arrayBuffer = async function () { await submitted; return read.call(this); };
    }""")
    give(page, "drop", "slow.png", gray(20))
    assert grays(submit(page)["images"]) == [20]

    page.click("#brush")
    dab(page, 0.25)
    with page.expect_request(GENERATIONS) as sent:
        page.evaluate("for (const id of ['done', 'generate']) document.getElementById(id).click()")
    assert (dots(sent.value.post_data_json), sent.value.post_data_json["mask_channel"]) == ([0.25], "luminance")


def test_a_mask_stays_for_another_try_and_through_a_look_at_the_gallery(page):
    script_results(page)
    page.fill("#prompt", "make it green")
    choose(page, "#choose", "photo.png", gray(10))
    page.click("#brush")
    dab(page, 0.25)
    page.click("#done")
    first = submit(page)
    expect(page.locator("#retries")).to_be_visible()
    assert (grays(first["images"]), dots(first)) == ([10], [0.25])
    assert submit(page) == first
    assert ask(page) == [200]  # the result, which is on show
    page.click(".thumbnail")
    assert ask(page) == [10]
    page.locator(".view").last.click()
    page.click("#delete")
    page.reload()
    expect(page.locator("#generate")).to_be_enabled()
    assert submit(page) == first


def test_a_result_does_not_displace_a_mask_that_was_painted_meanwhile(page):
    page.fill("#prompt", "make it green")
    choose(page, "#choose", "photo.png", gray(10))
    script_results(page)
    held = []
    page.route(GENERATIONS, lambda route: held.append(route))
    for number, is_done_first in enumerate([True, False], 1):
        with page.expect_request(GENERATIONS):
            page.click("#generate")
        page.click("#brush")
        dab(page, 0.25)
        if is_done_first:
            page.click("#done")
        held.pop().fallback()
        expect(page.locator("#gallery li")).to_have_count(number)
        if not is_done_first:
            page.click("#done")
        expect(page.get_by_title("Show photo.png").locator(".mask")).to_be_visible()
        page.click("#unmask")


def test_a_photo_replaces_the_inputs_unless_it_is_added(page):
    script_results(page)
    page.fill("#prompt", "make it green")
    submit(page)
    page.click("#edit")
    paint(page)
    give(page, "drop", "notes.txt", b"text", "text/plain")
    expect(page.locator("#messages")).to_contain_text("notes.txt cannot be used")
    expect(page.locator("#inputs .mask")).to_be_visible()
    choose(page, "#choose", "photo.png", gray(10))
    assert ask(page) == [10]
    choose(page, "#add", "further.png", gray(20))
    assert ask(page) == [10, 20]
    sent = submit(page)
    assert (grays(sent["images"]), "mask" in sent) == ([10, 20], False)
    give(page, "paste", "pasted.png", gray(30))
    assert grays(submit(page)["images"]) == [30]


def test_a_mask_on_a_24_megapixel_photo(page):
    size = (5712, 4284)
    fill(page, "make the circle green", num_inference_steps=1, partial_images=0, seed=1)
    choose(page, "#choose", "photo.png", png(size, "L", 90))
    paint(page)
    with page.expect_request(GENERATIONS):
        page.click("#generate")
    expect(page.locator("#cancel")).to_be_disabled(timeout=120_000)
    expect(page.locator("#messages p, .warning:has-text('mask')")).to_have_count(0)
    _, result = download(page)
    assert (result.size, result.getpixel((5000, 2142))) == (size, (90, 90, 90))
    assert result.getpixel((1428, 2142)) != (90, 90, 90)

    page.route(GENERATIONS, lambda route: route.abort())
    page.click("#reuse")
    assert {"reasoning", "size"} & submit(page).keys() == {"reasoning"}  # the server refuses to be asked for that size


def test_a_result_that_is_too_large_to_send_again_goes_as_a_jpeg_and_says_so(page):
    def with_small_limit(route):
        models = route.fetch().json()
        models["data"][0]["limits"]["max_body_bytes"] = 2**18
        route.fulfill(json=models)

    noise = np.random.default_rng(0).integers(100, 108, (400, 400, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    script_results(page, file.getvalue())
    page.route("**/v1/models", with_small_limit)
    page.reload()
    page.fill("#prompt", "a circle")
    expect(page.locator("#generate")).to_be_enabled()
    submit(page)
    page.click("#edit")
    (url,) = submit(page)["images"]
    assert (url.startswith("data:image/jpeg"), decode_image(url).size) == (True, (400, 400))
    expect(page.locator(".warning")).to_contain_text("sent as a JPEG")


def test_the_mask_dialog_undoes_and_cancels(page):
    script_results(page)
    page.fill("#prompt", "make it green")
    choose(page, "#choose", "photo.png", gray(10))
    paint(page, 0.25)
    page.click("#brush")
    expect(page.locator("#undo")).to_be_disabled()
    dab(page, 0.5)
    dab(page, 0.75)
    page.click("#wipe")
    page.click("#undo")
    page.keyboard.press("Control+z")
    page.click("#done")
    assert dots(submit(page)) == [0.25, 0.5]
    for leave in (lambda: page.click("#discard"), lambda: page.keyboard.press("Escape")):
        page.click("#brush")
        page.click("#wipe")
        dab(page, 0.75)
        leave()
        assert dots(submit(page)) == [0.25, 0.5]


def test_the_controls_are_in_view_on_every_screen(page):
    page.route(GENERATIONS, lambda route: None)  # an edit that never ends
    fill(page, "make it green")
    for size in [(40, 90), (90, 40)]:
        choose(page, "#choose", f"{size[0]}.png", png(size))
        paint(page)
        for viewport in (PHONE, LANDSCAPE, WIDE_LANDSCAPE, DESKTOP):
            page.set_viewport_size(viewport)
            page.click("#brush")
            expect(page.locator("#masking")).to_be_visible()
            for control in page.locator("#masking").locator("button, input, canvas").all():
                expect(control).to_be_in_viewport(ratio=0.99)
            page.click("#discard")
            assert page.locator("#brush").evaluate("(button) => button.scrollWidth <= button.clientWidth")
            page.click("#generate")
            expect(page.locator("#state")).to_be_in_viewport()
            assert page.locator("#state").bounding_box()["y"] >= page.locator("header").bounding_box()["height"]
            expect(page.locator("#cancel")).to_be_in_viewport(ratio=0.99)
            page.keyboard.press("Escape")
            expect(page.locator("#cancel")).to_be_disabled()


def test_the_automatic_strength_is_the_one_that_is_used(z_page):
    page = z_page
    fill(page, "a fox", **SMALL)
    choose(page, "#choose", "photo.png", gray(10))
    for strength in ("0.6", "1"):
        expect(page.locator("#slider")).to_have_value(strength)
        expect(page.locator("#amount")).to_have_text(f"automatic ({strength})")
        assert "strength" not in submit(page)
        expect(page.locator("dt:text-is('Strength') + dd")).to_have_text(strength)
        paint(page)


def test_tabs_share_the_gallery_and_each_keeps_its_form(page):
    script_results(page)
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("#generate")).to_be_enabled()
    for tab in (page, other, page):
        tab.fill("#prompt", "a circle")
        submit(tab)
    for tab in (page, other):
        expect(tab.locator(".seed")).to_have_text(["Seed 3", "Seed 2", "Seed 1"])
    other.click("#edit")
    page.locator(".view").nth(1).click()
    page.click("#delete")
    expect(other.locator(".seed")).to_have_text(["Seed 3", "Seed 1"])
    expect(other.locator("#editing")).to_be_hidden()

    choose(page, "#choose", "mine.png", gray(10))
    paint(page)
    choose(other, "#choose", "theirs.png", gray(20))
    other.fill("#prompt", "a square")
    page.reload()
    expect(page.get_by_title("Show mine.png").locator(".mask")).to_be_visible()
    expect(page.locator("#prompt")).to_have_value("a circle")
    other.click("#clear")
    expect(page.locator("#history")).to_be_hidden()


def test_an_answer_outlasts_a_reload_and_a_look_at_another_image(page):
    script_results(page)
    page.fill("#prompt", "describe the picture")
    assert ask(page) == []
    page.reload()
    expect(page.locator("#state, #heading, #text")).to_have_text(["Answered", "Answer", "It is gray."])
    expect(page.locator("#generate")).to_be_enabled()
    submit(page)
    choose(page, "#choose", "photo.png", gray(10))
    assert ask(page) == [10]
    page.click(".view")
    expect(page.locator("#text")).to_have_text("a thought")
    page.click(".thumbnail")
    page.reload()
    expect(page.locator("#state, #text")).to_have_text(["Answered, about the image on show", "It is gray."])


STORE_OF_RELEASE_0_1_0 = """async ([photo, result, mask]) => {
    const blob = (bytes) => new Blob([new Uint8Array(bytes)], { type: "image/png" });
    const input = { id: "m1", name: "photo.png", blob: blob(photo), width: 80, height: 48 };
    const values = { prompt: "make it green", strength: "0.5", shape: "", seed: "7", num_inference_steps: "2",
        guidance_scale: "", n: "", partial_images: "3", sampler: "", negative_prompt: "", adapters: [] };
    const made = { values, inputs: [input], mask: blob(mask), outcome: { reasoning: "a thought", size: "80x48" },
        settings: { seed: "7", strength: 0.5 }, warnings: ["A warning."], text: "a thought", seconds: 1.5 };
    const request = indexedDB.open("diptych:/", 1);
    request.onupgradeneeded = () => {
        const [images, form] = ["images", "form"].map((name) => request.result.createObjectStore(name));
        images.put({ id: "m2", name: "green.png", blob: blob(result), width: 80, height: 48, made }, "m2");
        form.put({ values: { ...values, prompt: "not sent yet" }, reused: null, shown: "m2" }, "values");
        form.put({ inputs: [input], mask: made.mask }, "inputs");
    };
    await new Promise((resolve) => (request.onsuccess = resolve));
}"""


def test_what_release_0_1_0_stored_opens_whole(browser, server):
    mask = Image.new("RGBA", (80, 48))
    mask.paste("#e91ee9", (0, 0, 30, 48))
    mask.save(file := io.BytesIO(), "PNG")
    with opened(browser, server.url, DESKTOP) as page:
        page.goto(f"{server.url}/page/page.css")  # the same site, without the page's scripts
        page.evaluate("new Promise((resolve) => (indexedDB.deleteDatabase('diptych:/').onsuccess = resolve))")
        page.evaluate(STORE_OF_RELEASE_0_1_0, [list(content) for content in (gray(10), gray(200), file.getvalue())])
        page.goto(server.url)
        expect(page.locator("#prompt")).to_have_value("not sent yet")
        expect(page.get_by_title("Show photo.png").locator(".mask")).to_be_visible()
        texts = ["Seed 7 · 1.5 s", "a thought", "A warning.", "make it green"]
        expect(page.locator("#state, #text, .warning, .caption")).to_have_text(texts)
        name, image = download(page)
        assert (name, image.getpixel((0, 0))) == ("green.png", 200)
        script_results(page)
        page.click("#reuse")
        expect(page.locator("#generate")).to_be_enabled()
        sent = submit(page)
        assert (sent["seed"], sent["strength"], sent["reasoning"], "size" in sent) == ("7", 0.5, "a thought", False)
        assert (grays(sent["images"]), dots(sent)) == ([10], [0.25])


def test_ten_references_give_an_image_with_its_alpha(browser, rgba_server):
    with opened(browser, rgba_server.url, DESKTOP) as page:
        expect(page.locator("#generate")).to_be_enabled()
        for number in range(10):
            choose(page, "#add" if number else "#choose", f"{number}.png", png((64, 32), "RGBA", (number, 0, 0, 99)))
        expect(page.locator("#add")).to_be_hidden()
        fill(page, "join them", guidance_scale=1, partial_images=1)
        expect(page.locator("[name=negative_prompt]")).to_have_attribute("placeholder", "needs guidance above 1")
        expect(page.locator("[name=rewrite_prompt]")).to_be_hidden()
        assert grays(submit(page)["images"]) == list(range(10))
        _, image = download(page)
        assert image.mode == "RGBA"
        expect(page.locator("#warnings")).to_be_empty()
        box = page.locator("#image").bounding_box()  # the checkerboard must not show beside the image
        assert box["width"] / box["height"] == pytest.approx(image.width / image.height, rel=0.01)


def test_a_rewritten_prompt_is_shown_and_reused_only_while_it_is_asked_for(browser, models):
    flags = "--no-warmup", "--default-sampling-params", '{"0": {"max_new_tokens": 24}}'
    with Server(models("krea2"), *flags) as server, opened(browser, server.wait_until_ready().url, DESKTOP) as page:
        expect(page.locator("#generate")).to_be_enabled()
        fill(page, "a fox", seed=1, **SMALL)
        page.select_option("[name=rewrite_prompt]", "yes")
        assert submit(page)["rewrite_prompt"] is True
        expect(page.locator("#heading")).to_have_text("Revised prompt")
        revised, (_, first) = page.text_content("#text"), download(page)

        page.click("#reuse")
        assert submit(page)["reasoning"] == revised
        assert levels(download(page)[1], first) == 0
        expect(page.locator("#warnings")).to_be_empty()
        page.select_option("[name=rewrite_prompt]", "no")
        assert "reasoning" not in submit(page)
        expect(page.locator("#text-pane")).to_be_hidden()


def test_the_adapters_follow_the_server_and_a_chosen_one_is_never_dropped(z_page):
    def with_another_adapter(route):
        body = route.fetch().json()
        body["data"][0]["adapters"] = ["chalk"]
        route.fulfill(json=body)

    z_page.locator("#settings").evaluate("(settings) => (settings.open = true)")
    z_page.get_by_label("ink", exact=True).check()
    z_page.route("**/v1/models", with_another_adapter)
    expect(z_page.locator("#adapters li")).to_have_text(["chalk", "ink"], use_inner_text=True)
    z_page.unroute_all(behavior="ignoreErrors")
