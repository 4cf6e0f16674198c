"""Runs a long mixed load against a server on loopback: `make soak`, or `python tests/helpers/soak.py [REQUESTS]`.

Every request must get the right answer or a clear error, and nothing may leak.
"""

import collections
import functools
import json
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from diptych import Engine, Request
from servers import Server, as_url, decode_image, events
from support import levels

AT_ONCE, ROUNDS = 32, 5
GROWTH = 1.1  # of memory, from the first round's end to the last's; the worker is killed in the first
GENERATIONS, CHAT = "/v1/images/generations", "/v1/chat/completions"
PROMPTS = ("a red circle", "two blue squares", "a green triangle", "a small yellow circle left of a purple square")
QUESTIONS = ("what can you draw?", "how many sides does a triangle have?", "how many sides does a square have?")
BAD = ({"prompt": ""}, {"n": 99}, {"size": "1x"}, {"images": ["AAAA"]}, {"seed": -2}, {"guidance_scale": "much"})
KINDS = {"image": 12, "edit": 3, "answer": 45, "bad": 20, "disconnect": 20}


def references():
    """Return, for each kind of request, bodies paired with the engine's result for each alone."""
    with Engine(device="cpu") as engine:
        bodies = [{"prompt": prompt, "seed": seed, "num_inference_steps": 2} for seed, prompt in enumerate(PROMPTS)]
        images = [engine.generate(Request(**body)).images[0] for body in bodies]
        edit = {"prompt": "make it orange", "seed": 1, "num_inference_steps": 1}
        edited = [engine.generate(Request(**edit, images=image)).images[0] for image in images[:2]]
        answers = [engine.generate(Request(prompt=text, output="text", seed=1)).text for text in QUESTIONS]
    chats = [{"messages": [{"role": "user", "content": text}], "seed": 1} for text in QUESTIONS]
    return {
        "image": list(zip(bodies, images, strict=True)),
        "edit": list(zip([edit | {"images": [as_url(image)]} for image in images[:2]], edited, strict=True)),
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


def main(count):
    known, outcomes, memory, began = references(), collections.Counter(), [], time.monotonic()
    with Server() as server, ThreadPoolExecutor(AT_ONCE) as clients:
        server.wait_until_ready()
        for turn in range(ROUNDS):
            for done, outcome in enumerate(
                clients.map(functools.partial(send_one, server, known), range(turn, count, ROUNDS))
            ):
                outcomes[outcome] += 1
                if (turn, done) == (0, count // ROUNDS // 8):
                    os.kill(server.workers()[0], signal.SIGKILL)
            server.wait_until_ready().wait_until_idle()  # which includes every page
            names = "process_resident_memory_bytes", "diptych_worker_resident_bytes"
            memory.append([round(server.metric(name) / 2**20) for name in names])
        restarts = server.metric("diptych_worker_restarts_total")
    seconds = round(time.monotonic() - began)
    print(json.dumps({"outcomes": outcomes, "restarts": restarts, "server and worker MiB": memory, "seconds": seconds}))
    assert restarts == 1
    assert all(last <= GROWTH * first for first, last in zip(memory[0], memory[-1], strict=True))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
