"""The Dockerfile and the Kubernetes manifest agree with each other and with the server. No container is built."""

import json
import re
from pathlib import Path

import httpx
import yaml

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text(encoding="utf-8")
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_bytes())}
PODS = OBJECTS["StatefulSet"]["spec"]
POD = PODS["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_the_pods_command_serves_on_its_port_and_drains_in_time(serve, monkeypatch):
    (variable,) = CONTAINER["env"]
    monkeypatch.setenv(variable["name"], "secret")
    program, command, *flags = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    model, _, settings = serve(*flags, *CONTAINER["args"])
    assert (program, command, model) == ("diptych", "serve", "Tongyi-MAI/Z-Image-Turbo")
    assert (settings.api_keys, settings.port) == (("secret",), CONTAINER["ports"][0]["containerPort"])
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + settings.drain_timeout < POD["terminationGracePeriodSeconds"]


def test_an_update_leaves_a_pod_serving_and_each_pod_has_its_volumes():
    assert (PODS["updateStrategy"]["type"], PODS["replicas"] > 1) == ("RollingUpdate", True)
    selectors = [spec["selector"]["matchLabels"] for spec in (PODS, OBJECTS["PodDisruptionBudget"]["spec"])]
    assert [*selectors, OBJECTS["Service"]["spec"]["selector"]] == [PODS["template"]["metadata"]["labels"]] * 3
    volumes = [*POD["volumes"], *(claim["metadata"] for claim in PODS["volumeClaimTemplates"])]
    assert {volume["name"] for volume in volumes} == {mount["name"] for mount in CONTAINER["volumeMounts"]}


def test_the_probes_need_no_key(z_server):
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert httpx.get(z_server.url + CONTAINER[probe]["httpGet"]["path"], trust_env=False).status_code == 200


def test_the_image_has_its_sources_and_keeps_its_caches_on_the_volume():
    copied = {name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(encoding="utf-8"), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)
    (volume,) = [mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount["name"] == "cache"]
    assert set(re.findall(rf"(\w+)={volume}/", DOCKERFILE)) == {"HF_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"}
