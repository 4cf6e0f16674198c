"""Runs a long mixed load against a server on loopback: `make soak`, or `python tests/helpers/soak.py [REQUESTS]`.

Every request must get the right answer or a clear error, and nothing may leak. Throughout, there are more idle
connections than file descriptors, and stalled uploads. Large photos come first, alone and then many at once.
"""

import base64
import collections
import contextlib
import functools
import io
import json
import os
import random
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from PIL import Image, ImageChops

from diptych import Engine, Request
from servers import Server, as_url, decode_image, events
from support import levels

AT_ONCE, ROUNDS = 32, 5
MAX_FILES, IDLE, STALLED, PHOTO_REQUESTS = 256, 300, 16, 12
REQUEST_MEMORY = 2**30  # bytes for all requests in flight; those with photos need more together
PHOTOS_MB = 250  # how much more a process may hold for three 50-megapixel photos than for three thumbnails
GROWTH = 1.1  # of memory, from the second round's end to the last's; the worker is replaced in the first
GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
PROMPTS = ("a red circle", "two blue squares", "a green triangle", "a small yellow circle left of a purple square")
QUESTIONS = ("what can you draw?", "how many sides does a triangle have?", "how many sides does a square have?")
BAD = ({"prompt": ""}, {"n": 99}, {"size": "1x"}, {"images": ["AAAA"]}, {"seed": -2}, {"guidance_scale": "much"})
KINDS = {"image": 12, "edit": 3, "answer": 45, "bad": 20, "disconnect": 20, "photo": 1}


@functools.cache
def photo(width, height):
    """Return a JPEG with a gradient and some grain, of about the size that a camera's would have."""
    grain = Image.effect_noise((width // 4, height // 4), 12).resize((width, height))
    gradient = Image.linear_gradient("L").resize((width, height))
    bands = grain, gradient, ImageChops.invert(grain)
    Image.merge("RGB", bands).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def references():
    """Return, for each kind of request, bodies paired with the engine's result for each alone."""
    with Engine(device="cpu") as engine:
        bodies = [{"prompt": prompt, "seed": seed, "num_inference_steps": 2} for seed, prompt in enumerate(PROMPTS)]
        images = [engine.generate(Request(**body)).images[0] for body in bodies]
        edit = {"prompt": "make it orange", "seed": 1, "num_inference_steps": 1}
        edited = [engine.generate(Request(**edit, images=image)).images[0] for image in images[:2]]
        from_photo = engine.generate(Request(**edit, images=photo(4000, 3000))).images[0]
        answers = [engine.generate(Request(prompt=text, output="text", seed=1)).text for text in QUESTIONS]
    chats = [{"messages": [{"role": "user", "content": text}], "seed": 1} for text in QUESTIONS]
    return {
        "image": list(zip(bodies, images, strict=True)),
        "edit": list(zip([edit | {"images": [as_url(image)]} for image in images[:2]], edited, strict=True)),
        "photo": [(edit | {"images": [base64.b64encode(photo(4000, 3000)).decode()]}, from_photo)],
        "answer": list(zip(chats, answers, strict=True)),
    }


def disconnect(server, rng):
    body = {"prompt": rng.choice(PROMPTS), "num_inference_steps": 200, "stream": rng.random() < 0.5}
    try:
        with server.http.stream("POST", GENERATIONS, json=body, timeout=rng.uniform(0.05, 1)) as response:
            next(events(response), None)
    except httpx.TimeoutException:
        pass
    return "disconnected"


def send_one(server, known, number):
    rng = random.Random(number)
    (kind,) = rng.choices(list(KINDS), KINDS.values())
    if kind == "disconnect":
        return disconnect(server, rng)
    body, expected = ({"prompt": "a"} | rng.choice(BAD), None) if kind == "bad" else rng.choice(known[kind])
    streams = kind in ("image", "edit") and rng.random() < 0.5
    response = server.http.post(CHAT if kind == "answer" else GENERATIONS, json=body | {"stream": streams})
    reply = list(events(response))[-1] if streams and response.status_code == 200 else response.json()
    if "error" in reply:
        assert reply["error"]["code"] == "unavailable" or (kind, response.status_code) == ("bad", 400), reply
        assert reply["error"]["message"]
        time.sleep(int(response.headers.get("Retry-After", 0)))
        return reply["error"]["code"]
    if kind == "answer":
        assert reply["choices"][0]["message"]["content"] == expected, reply
    else:
        assert levels(decode_image((reply if streams else reply["data"][0])["b64_json"]), expected) <= 1, (number, body)
    return kind


def upload_photos(server, count, size):
    """Send an edit of several photos, and return its status."""
    files = [("image[]", ("photo.jpg", photo(*size), "image/jpeg"))] * count
    fields = {"prompt": "make it orange", "num_inference_steps": 1, "bot_task": "image"}
    return server.http.post(EDITS, data=fields, files=files).status_code


def peak_megabytes(server):
    """Return the most memory that the server's process and its worker have held so far."""
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in (server.process.pid, *server.workers())]
    return [round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6) for status in statuses]


def load_with_photos(server, clients):
    """Return the peaks of memory after each kind of load."""
    peaks = {"at the start": peak_megabytes(server)}
    assert [upload_photos(server, 4, (4000, 3000)) for _ in range(6)] == [400] * 6  # the model takes three
    peaks["too many photos"] = peak_megabytes(server)
    assert upload_photos(server, 3, (408, 307)) == 200
    peaks["three thumbnails"] = small = peak_megabytes(server)
    assert upload_photos(server, 3, (8160, 6144)) == 200
    peaks["three photos of 50 megapixels"] = large = peak_megabytes(server)
    assert all(after - before < PHOTOS_MB for before, after in zip(small, large, strict=True)), peaks
    statuses = collections.Counter(clients.map(lambda _: upload_photos(server, 3, (8160, 6144)), range(PHOTO_REQUESTS)))
    assert {200} <= statuses.keys() <= {200, 429}, statuses
    peaks[f"{PHOTO_REQUESTS} such requests at once, {statuses[429]} of them refused"] = most = peak_megabytes(server)
    assert most[0] - small[0] < REQUEST_MEMORY / 1e6, peaks
    return peaks


@contextlib.contextmanager
def bad_neighbors(server):
    with contextlib.ExitStack() as stack:
        for _ in range(STALLED):
            stack.enter_context(server.stalled_upload(GENERATIONS, b" " * 2**22, 2**23))
        for _ in range(IDLE):
            stack.enter_context(server.connect())
        yield


def main(count):
    known, outcomes, memory, began = references(), collections.Counter(), [], time.monotonic()
    flags = "--request-memory-bytes", REQUEST_MEMORY
    with Server(*flags, max_files=MAX_FILES) as server, ThreadPoolExecutor(AT_ONCE) as clients:
        peaks = load_with_photos(server.wait_until_ready(), clients)
        for turn in range(ROUNDS):
            with bad_neighbors(server):
                sent = clients.map(functools.partial(send_one, server, known), range(turn, count, ROUNDS))
                for done, outcome in enumerate(sent):
                    outcomes[outcome] += 1
                    if (turn, done) == (0, count // ROUNDS // 8):
                        os.kill(server.workers()[0], signal.SIGKILL)
            server.wait_until_ready().wait_until_idle()  # which includes every page
            time.sleep(4)  # an idle process gives freed memory back
            names = "process_resident_memory_bytes", "diptych_worker_resident_bytes"
            memory.append([round(server.metric(name) / 1e6) for name in names])
        peaks["the mixed load, with a new worker"] = peak_megabytes(server)
        restarts, uploads = server.metric("diptych_worker_restarts_total"), server.metric("diptych_uploads")
    report = {"outcomes": outcomes, "restarts": restarts, "seconds": round(time.monotonic() - began)}
    print(json.dumps(report | {"server and worker MB": {"peak": peaks, "after each round": memory}}))
    assert (restarts, uploads) == (1, 0)
    assert not any("Traceback" in line for line in server.log), "".join(server.log)
    assert all(last <= GROWTH * first for first, last in zip(memory[1], memory[-1], strict=True))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
