"""The admin key, and sleeping and new weights on a server."""

import pytest
from safetensors.torch import save, save_file

from diptych.errors import InputError
from diptych.loader.checkpoint import Checkpoint
from servers import Server
from support import until

ADMIN = {"Authorization": "Bearer master-key"}
SLEEP, WAKE = "/v1/omni/sleep", "/v1/omni/wakeup"
FROM_DISK, FROM_TENSOR = "/update_weights_from_disk", "/update_weights_from_tensor"


def test_without_an_admin_key_the_routes_do_not_exist(server):
    assert server.http.post(SLEEP, json={}, headers=ADMIN).status_code == 404
    assert SLEEP not in server.http.get("/openapi.json").json()["paths"]


def test_the_admin_key_is_a_secret_of_its_own(serve, monkeypatch):
    monkeypatch.setenv("DIPTYCH_ADMIN_KEY", "master-key")
    settings = serve("--api-key", "user")[2]
    assert (settings.all_keys, "master-key" in repr(settings)) == (("user", "master-key"), False)
    with pytest.raises(InputError, match="also an API key"):
        serve("--api-key", "master-key")


def test_an_idle_server_wakes_for_a_request_and_one_that_was_put_to_sleep_does_not(tmp_path):
    def chat():
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "temperature": 0}
        return http.post("/v1/chat/completions", json=body | {"modalities": ["text"]})

    def admin(route, **body):
        return http.post(route, json=body, headers=ADMIN)

    with Server("--no-warmup", "--admin-key", "master-key", "--idle-sleep", 0.3, key="user") as server:
        http = server.wait_until_ready().http
        until(lambda: http.get("/is_sleeping").json()["is_sleeping"])
        assert http.get("/health").json()["status"] == "ready"
        expected = chat().json()["choices"]

        assert [http.post(path, json={}).status_code for path in (SLEEP, WAKE, f"{SLEEP}%0A")] == [401, 401, 404]
        assert [admin(SLEEP, **body).status_code for body in ({"level": 3}, {"stage_ids": [2]})] == [400, 400]
        assert "in the body" in admin(f"{SLEEP}?level=1").text
        assert "Invalid request: level is 3" in admin(SLEEP, level=3).text
        reply = admin(SLEEP, stage_ids=[0, 1]).json()
        assert (reply["status"], reply["acks"][0]["status"], reply["warnings"]) == ("SUCCESS", "SUCCESS", [])
        health, refused = http.get("/health"), chat()
        assert (health.status_code, health.json()["status"]) == (503, "sleeping")
        assert (refused.status_code, WAKE in refused.text) == (503, True)
        assert server.metric("diptych_sleep_level") == 2

        assert "all stages" in admin(WAKE, stage_ids=[0]).json()["warnings"][0]
        assert chat().json()["choices"] == expected

        head = next(weight for weight in Checkpoint("builtin").weights() if weight.name == "lm_head.weight")
        original = {head.name: head.tensors["values"].read()}
        save_file({head.name: -original[head.name]}, path := tmp_path / "head.safetensors")
        assert http.post(FROM_DISK, json={"model_path": str(path)}).status_code == 401
        missing = admin(FROM_DISK, model_path=str(tmp_path / "absent.safetensors"))
        assert (missing.status_code, http.post(FROM_TENSOR, content=b"{}", headers=ADMIN).status_code) == (400, 400)
        until(lambda: http.get("/is_sleeping").json()["is_sleeping"])
        assert admin(FROM_DISK, model_path=str(path)).json()["weight_version"] == 1
        assert chat().json()["choices"] != expected
        assert http.post(FROM_TENSOR, content=save(original), headers=ADMIN).json()["success"]
        restored = chat().json()
        assert (restored["choices"], restored["weight_version"]) == (expected, 2)
        assert "host memory" in admin(SLEEP).json()["warnings"][0]
        assert "master-key" not in "".join(server.log)
