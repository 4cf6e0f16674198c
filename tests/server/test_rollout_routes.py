"""A rollout with the largest seed, through the server."""

import base64

import numpy as np


def test_a_reply_has_the_trajectory_and_exact_seeds(z_server):
    body = {"prompt": "a fox", "size": "32x32", "steps": 2, "n": 2, "seed": 2**64 - 1}
    body |= {"sampler_name": "CPS", "scheduler": "simple", "return_trajectory": True}
    reply = z_server.http.post("/v1/images/generations", json=body).json()
    assert [image["seed"] for image in reply["data"]] == [2**64 - 1, 0]
    assert (reply["trajectory_latents"]["shape"], reply["settings"]["sampler"]) == ([2, 3, 16, 4, 4], "cps")
    log_probs = np.frombuffer(base64.b64decode(reply["trajectory_log_probs"]["b64"]), "<f4").reshape(2, 2)
    assert (log_probs != 0).tolist() == [[True, False]] * 2
