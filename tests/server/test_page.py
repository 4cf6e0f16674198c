"""The page at /, in headless Chromium: against the built-in model, and against scripted answers for rare states."""

import json

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

from support import SQUARE
from system_packages import require_program

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
GENERATIONS = "**/v1/images/generations"
MARKUP = "<img src=x onerror=alert(1)><marquee>" + "wide" * 40 + "</marquee>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium", "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """The page on a phone. Whatever a test does, it stays within its origin, its content policy and the screen."""
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        page, urls, problems = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.goto(server.url)
        expect(page.locator("#generate")).to_be_enabled()
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert [url for url in urls if not url.removeprefix("blob:").startswith((server.url, "data:"))] == []
    assert problems == []


def fill(page, prompt, **settings):
    page.fill("#prompt", prompt)
    page.evaluate("document.getElementById('settings').open = true")
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))


def submit(page):
    """Press Ctrl+Enter, wait for the end, and return what was sent."""
    with page.expect_request(GENERATIONS) as sent:
        page.press("#prompt", "Control+Enter")
    expect(page.locator("#cancel")).to_be_hidden()
    return sent.value.post_data_json


def give(page, how, name, kind="image/png"):
    """Drop or paste a file."""
    script = """([how, name, type, bytes]) => {
        const data = new DataTransfer(), Kind = how === "drop" ? DragEvent : ClipboardEvent;
        data.items.add(new File([new Uint8Array(bytes)], name, { type }));
        document.body.dispatchEvent(new Kind(how, { dataTransfer: data, clipboardData: data, bubbles: true }));
    }"""
    page.evaluate(script, [how, name, kind, list(SQUARE.read_bytes())])


def stream(*events):
    return ": alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def test_generate_download_and_edit(page):
    seed = str(2**53 + 1)
    fill(page, f"a red circle {MARKUP[:37]}", seed=seed, num_inference_steps=2)
    page.evaluate("""() => {
        const image = document.getElementById("image");
        window.shown = [];
        new MutationObserver(() => shown.push([image.alt, document.getElementById("text").textContent]))
            .observe(image, { attributeFilter: ["src"] });
    }""")
    assert set(submit(page)) == {"prompt", "seed", "num_inference_steps", "partial_images", "stream"}
    first, reasoning = page.evaluate("shown[0]")
    assert first == "Preview"
    assert "circle" in reasoning
    assert "think>" not in reasoning
    expect(page.locator(".caption")).to_have_text(f"a red circle {MARKUP[:37]}")
    expect(page.locator(".warning").first).to_be_visible()  # of the unknown words
    expect(page.locator("marquee")).to_have_count(0)

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"diptych-{seed}.png"
    with Image.open(download.value.path()) as image:
        assert image.size == (256, 256)

    page.get_by_role("button", name="Edit this").click()
    expect(page.locator("#inputs img")).to_have_attribute("alt", f"diptych-{seed}.png")
    fill(page, "make it green", seed=7, num_inference_steps=1, partial_images=0)
    assert len(submit(page)["images"]) == 1
    expect(page.locator(".seed")).to_have_text(["Seed 7", f"Seed {seed}"])
    expect(page.locator("#text")).to_contain_text("green")

    page.locator(".view").last.click()
    expect(page.locator("#text")).to_have_text(reasoning)
    page.locator(".seed").last.click()
    expect(page.locator("[name=seed]")).to_have_value(seed)


def test_cancel_then_add_images_and_ask(page, tmp_path):
    fill(page, "a red circle", num_inference_steps=100)
    page.click("#generate")
    expect(page.locator("#text")).not_to_be_empty()
    with page.expect_event("requestfailed"):
        page.click("#cancel")
    expect(page.locator("#state")).to_have_text("Cancelled")
    expect(page.locator("#gallery li, .error")).to_have_count(0)

    give(page, "drop", "notes.txt", "text/plain")
    expect(page.locator(".error")).to_have_text("notes.txt is not an image.")
    for how in ("drop", "paste"):
        give(page, how, f"{how}.png")
        page.get_by_role("button", name=f"Remove {how}.png").click()
    image = Image.new("RGB", (256, 256), "whitesmoke")
    ImageDraw.Draw(image).circle((128, 128), 45, fill=(220, 40, 40))
    image.save(tmp_path / "circle.png")
    with page.expect_file_chooser() as chooser:
        page.click("#choose")
    chooser.value.set_files(tmp_path / "circle.png")
    expect(page.locator("#inputs li")).to_have_count(1)
    page.fill("#prompt", "describe the picture")
    page.evaluate("document.querySelector('[name=seed]').value = 7")
    with page.expect_request("**/v1/chat/completions") as asked:
        page.click("#ask")
    assert asked.value.post_data_json["seed"] == "7"
    expect(page.locator("#state")).to_have_text("Answered")
    expect(page.locator("#text")).to_contain_text("red circle")


def test_failures_are_shown_and_markup_stays_text(page):
    error, delta = {"error": {"message": MARKUP}}, {"type": "ar_delta", "delta": MARKUP}
    fill(page, "a red circle", shape="16 : 9")
    for answer, message in [
        ({"status": 429, "json": error}, MARKUP),
        ({"status": 502, "body": "Bad Gateway"}, "The server answered 502."),
        ({"body": stream(delta)}, "The connection closed before the end."),
        ({"body": stream(delta, {"type": "error"} | error)}, MARKUP),
    ]:
        page.route(GENERATIONS, lambda route, _, answer=answer: route.fulfill(**answer))
        assert submit(page)["aspect_ratio"] == "16:9"
        expect(page.locator(".error")).to_have_text(message)
    expect(page.locator("#text")).to_have_text(MARKUP)
    expect(page.locator("marquee")).to_have_count(0)


def test_it_waits_for_the_model_and_asks_for_a_key(page):
    def guard(route):
        return (
            route.fallback()
            if route.request.headers.get("authorization") == "Bearer right"
            else route.fulfill(status=401)
        )

    page.route("**/health", lambda route: route.fulfill(status=503, json={"status": "loading"}))
    page.route("**/v1/*", guard)
    page.reload()
    expect(page.locator("#health")).to_have_text("The server is loading")
    expect(page.locator("#generate")).to_be_disabled()
    page.unroute("**/health")
    page.fill("#key", "\u20ac")  # no header can hold it
    page.press("#key", "Enter")
    assert page.evaluate("sessionStorage.getItem('key')") is None
    page.fill("#key", "wrong")
    page.press("#key", "Enter")
    expect(page.locator(".error")).to_have_text("The server refused that key.")
    page.fill("#key", "right")
    page.press("#key", "Enter")
    expect(page.locator("#login")).to_be_hidden()
    expect(page.locator("#generate")).to_be_enabled()
