"""The nodes, against stand-ins for ComfyUI. `test_real_comfyui.py` runs them in a real one."""

import html
import importlib
import inspect
import runpy
import shutil
import socket
import sys
import threading
import tomllib

import numpy as np
import pytest
import torch
from PIL import Image

import loras
from comfy_stand_ins import WORKFLOWS, Comfy, Interrupted, read_workflow
from diptych import CheckpointError, DiptychError, Engine, InputError, OutOfMemoryError, Request
from diptych.client import Client
from diptych.engine.api import core_of
from diptych.family import families
from diptych.loader.lora_sources import open_lora
from presets import PRESET_IDS, single_files, use_tiny_preset
from support import python, until
from tiny_pipelines import random_image, z_image_controlnet

ROOT = WORKFLOWS.parent
SMALL = {"steps": 2, "width": 64, "height": 48, "previews": 0}
SMALL_REQUEST = {"prompt": "a fox", "seed": 0, "num_inference_steps": 2, "width": 64, "height": 48}
PHOTO = random_image(64, 48)
WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN")


def as_tensor(*images):
    return torch.from_numpy(np.stack(images)) / 255


@pytest.fixture(scope="module")
def _stand_in(tmp_path_factory, models):
    with pytest.MonkeyPatch.context() as monkeypatch:
        comfy = Comfy(tmp_path_factory.mktemp("ComfyUI"), monkeypatch)
        (comfy.folder / "models/diffusers/z").symlink_to(models("z_image"))
        yield comfy
        for name in [name for name in sys.modules if name.startswith("diptych.comfyui")]:
            del sys.modules[name]


@pytest.fixture
def comfy(_stand_in):
    _stand_in.reset()
    with torch.inference_mode():  # as ComfyUI runs its nodes
        yield _stand_in


@pytest.fixture(scope="module")
def nodes(_stand_in):
    return importlib.import_module("diptych.comfyui.nodes")


@pytest.fixture(scope="module")
def z_image(nodes):
    return nodes.Loader().load("diffusers/z")[0]


@pytest.fixture(scope="module")
def reference(models):
    """Return the pixels that a plain engine gives for some request fields."""
    with Engine(models("z_image"), device="cpu") as engine:
        yield lambda **fields: as_tensor(*engine.generate(Request(**SMALL_REQUEST | fields)).images)


@pytest.fixture
def generate(nodes, comfy):
    return lambda model, prompt="a fox", **inputs: nodes.Generate().generate(
        model, prompt, node_id="3", **SMALL | inputs
    )


def engine_of(model):
    return model.engine._engine


def test_a_clone_is_a_package_of_nodes(nodes, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for node in runpy.run_path(str(ROOT / "__init__.py"))["NODE_CLASS_MAPPINGS"].values():
        declared = {name for group in node.INPUT_TYPES().values() for name in group}
        taken = inspect.signature(getattr(node, node.FUNCTION)).parameters.keys() - {"self"}
        assert declared == taken or ("parts" in taken and declared > taken - {"parts"})
        assert len(node.RETURN_TYPES) == len(node.RETURN_NAMES)
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    required = (ROOT / "requirements.txt").read_text().splitlines()[1:]
    assert required == [each for each in dependencies if not each.startswith("torch")]

    (tmp_path / "diptych").symlink_to(ROOT)
    beside = python("-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from diptych import Request")
    assert beside.returncode == 0, beside.stderr


@pytest.mark.parametrize("name", ["generate", "edit", "inpaint", "second_pass"])
def test_the_workflows_run_offline_from_single_files(name, nodes, comfy, models, tmp_path, monkeypatch):
    family = "qwen_image21" if name == "edit" else "z_image"
    use_tiny_preset(family, models(family), monkeypatch)
    bundled = comfy.folder / "comfy/text_encoders/qwen25_tokenizer"
    shutil.rmtree(bundled, ignore_errors=True)
    shutil.copytree(next(models(family).glob("*/tokenizer.json")).parent, bundled)
    prompt, files = read_workflow(name), single_files(models(family), tmp_path)
    assert prompt["1"]["inputs"]["model"] == PRESET_IDS[family]
    kinds = {"diffusion_model": "diffusion_models", "text_encoder": "text_encoders", "vae": "vae"}
    for (part, kind), file in zip(kinds.items(), files.values(), strict=True):
        shutil.copy(file, comfy.folder / "models" / kind / prompt["1"]["inputs"][part])

    mask = torch.zeros(1, 48, 64)
    mask[:, 16:, 32:] = 1
    outputs = {}
    for number, step in prompt.items():
        inputs = {key: outputs[v[0]][v[1]] if isinstance(v, list) else v for key, v in step["inputs"].items()}
        if step["class_type"] == "LoadImage":
            outputs[number] = as_tensor(PHOTO), mask
        elif step["class_type"] == "SaveImage":
            saved = inputs["images"]
        elif node := nodes.NODE_CLASS_MAPPINGS.get(step["class_type"]):
            declared = node.INPUT_TYPES()["required"] | node.INPUT_TYPES().get("optional", {})
            widgets = [key for key, (kind, *_) in declared.items() if isinstance(kind, list) or kind in WIDGETS]
            assert [key for key in step["inputs"] if key in widgets] == widgets  # the page fills them by position
            assert all(inputs[key] in declared[key][0] for key in widgets if isinstance(declared[key][0], list))
            if node is nodes.Generate:
                inputs |= {"width": inputs["width"] // 16, "height": inputs["height"] // 16, "steps": 2}
                inputs["extra_fields"] = '{"output_resolution": 64}' if name == "edit" else ""
            outputs[number] = getattr(node(), node.FUNCTION)(**inputs)
    sizes = {"generate": (64, 64), "edit": (64, 64), "inpaint": (48, 64), "second_pass": (96, 96)}
    assert (saved.shape, saved.dtype) == ((1, *sizes[name], 3), torch.float32)


def test_settings_have_comfyuis_meanings(generate, comfy, z_image, reference):
    assert torch.equal(generate(z_image, cfg=1)[0], reference(guidance_scale=0))
    assert not comfy.texts
    assert torch.equal(generate(z_image, cfg=1, negative_prompt="fog")[0], reference(guidance_scale=0))
    assert comfy.texts == ["Warning: negative_prompt has no effect: cfg is 1."]
    last_seed = 2**64 - 1
    guided = reference(guidance_scale=2.5, negative_prompt="fog", seed=last_seed, n=2)
    assert torch.equal(generate(z_image, cfg=3.5, negative_prompt="fog", seed=last_seed, batch_size=2)[0], guided)

    comfy.updates.clear()
    changed = generate(z_image, image=as_tensor(PHOTO), steps=3, denoise=0.3)[0]  # the last 3 of 10 steps
    assert comfy.updates == [(1, 3), (2, 3), (3, 3)]
    assert torch.equal(changed, reference(images=[PHOTO], num_inference_steps=10, strength=0.25))
    generate(z_image, image=as_tensor(PHOTO))
    assert "denoise 1 keeps nothing" in comfy.texts[-1]


def test_a_mask_repaints_what_the_editor_has_painted_in_each_image_of_a_batch(generate, z_image, reference):
    images, mask = as_tensor(PHOTO, random_image(64, 48, 1)), torch.zeros(1, 24, 32)  # a mask is stretched
    mask[:, :, 24:] = 1
    repainted, _, transparency, _ = generate(z_image, image=images, mask=mask)
    assert torch.equal(repainted[:, :, :32], images[:, :, :32])
    assert (repainted - images)[:, :, 50:].abs().mean((1, 2, 3)).min() > 0.05
    assert torch.equal(transparency, torch.zeros(2, 48, 64))
    faint = reference(images=[PHOTO], mask=Image.new("L", PHOTO.size, 102), soft_mask=True)
    assert torch.equal(generate(z_image, image=images[:1], mask=torch.full((1, 48, 64), 0.4))[0], faint)


def test_loras_stack_and_a_controlnet_steers(nodes, generate, comfy, z_image, reference, models, tmp_path):
    folder = comfy.folder / "models"
    with torch.inference_mode(False):
        lora = loras.save(loras.for_every_layer(models("z_image"), "transformer.layers"), folder / "loras")
        z_image_controlnet(controlnet := folder / "model_patches/union")
    (once,) = nodes.Lora().add(z_image, lora.name, 0.5)
    (twice,) = nodes.Lora().add(once, lora.name, -0.2)
    assert torch.equal(generate(twice)[0], reference(lora=[lora, lora], lora_scale=[0.5, -0.2]))

    (steered,) = nodes.ControlNet().add(z_image, "union/diffusion_pytorch_model.safetensors", 0.7, as_tensor(PHOTO))
    with Engine(models("z_image"), device="cpu", controlnet=controlnet) as engine:
        expected = engine.generate(Request(**SMALL_REQUEST, control_image=PHOTO, control_scale=0.7)).images
    assert torch.equal(generate(steered)[0], as_tensor(*expected))
    with_controlnet = engine_of(z_image)
    assert torch.equal(generate(z_image)[0], reference())
    assert engine_of(z_image) is with_controlnet
    inpainted = generate(z_image, image=as_tensor(PHOTO), mask=torch.ones(48, 64))[0]
    assert torch.equal(inpainted, reference(images=[PHOTO], mask=Image.new("L", PHOTO.size, 255)))


def test_the_reasoning_and_an_answer_come_out_as_text(nodes, generate, comfy):
    (model,) = nodes.Loader().load("builtin")
    image, reasoning, *_ = generate(model, "a red circle", steps=4, width=0, height=0)
    assert reasoning.startswith("<think>")
    assert comfy.texts[-1] == html.escape(reasoning)
    (answer,) = nodes.Ask().ask(model, "what color is the circle?", image=image, extra_fields='{"temperature": 0}')
    assert "red" in answer


def test_previews_arrive_and_cancel_ends_the_request(nodes, generate, comfy, z_image, monkeypatch):
    generate(z_image, steps=4, previews=2)
    assert [(kind, image.size) for kind, image, _ in comfy.previews] == [("JPEG", (64, 48))] * 2

    # No event arrives while the engine is held in its first step, so only the watching thread can notice Cancel.
    transformer, released = core_of(engine_of(z_image)).model.networks.transformer, threading.Event()

    def hold(*arguments):
        comfy.is_cancelled = True
        released.wait(60)

    with transformer.layers[0].register_forward_pre_hook(hold), pytest.raises(Interrupted):
        generate(z_image, steps=1000)
    assert not released.is_set()
    released.set()
    comfy.reset()
    generate(z_image)
    assert comfy.updates == [(1, 2), (2, 2)]


def test_the_device_is_shared_in_both_directions(nodes, generate, comfy, z_image):
    image = generate(z_image)[0]
    engine = engine_of(z_image)
    comfy.memory.free_memory(2**30, torch.device("cpu"))
    assert not engine.is_sleeping()
    comfy.free_bytes = 0
    comfy.memory.free_memory(2**30, torch.device("cpu"))  # as ComfyUI does before it loads a model
    assert engine.is_sleeping()
    comfy.own_model_bytes = 2**40
    assert torch.equal(generate(nodes.Loader().load("diffusers/z")[0])[0], image)
    assert (engine_of(z_image), engine.is_sleeping(), comfy.own_model_bytes) == (engine, False, 0)

    assert nodes.Unload().unload(z_image, keep_in_ram=True, image=image)[0] is image
    assert engine.is_sleeping()
    nodes.Unload().unload(z_image)
    assert core_of(engine).closed
    assert torch.equal(generate(z_image)[0], image)


def test_a_full_device_is_cleared_once_and_then_reported(generate, comfy, z_image, monkeypatch):
    generate(z_image)
    tries = []

    def fail(request):
        tries.append(comfy.own_model_bytes)
        raise OutOfMemoryError("Ran out of memory while denoising.")

    monkeypatch.setattr(engine_of(z_image), "stream", fail)
    comfy.own_model_bytes = 5
    with pytest.raises(OutOfMemoryError, match="while denoising"):
        generate(z_image)
    assert tries == [5, 0]


def test_an_engine_ends_when_comfyui_drops_the_loaders_output(nodes, generate):
    (model,) = nodes.Loader().load("diffusers/z", extra_options='{"max_num_seqs": 1}')
    generate(model)
    core = core_of(engine_of(model))
    del model
    until(lambda: core.closed)


def test_a_server_gives_the_same_nodes(nodes, generate, comfy, server):
    (remote,), (local,) = nodes.Loader().load("builtin", url=server.url), nodes.Loader().load("builtin")
    inputs = {"prompt": "a red circle", "width": 0, "height": 0, "previews": 1, "cfg": 2}
    image, reasoning, _, latent = generate(remote, **inputs)
    assert (len(comfy.previews), comfy.updates[-1]) == (1, (2, 2))
    expected = generate(local, **inputs)
    assert reasoning == expected[1]
    assert (image - expected[0]).abs().max() < 0.02
    assert generate(remote, **inputs, latent=latent, denoise=0.5)[0].shape == image.shape
    assert generate(remote, **inputs, image=image, mask=torch.ones(8, 8))[0].shape == image.shape


def test_the_key_goes_only_to_the_users_own_server(nodes, monkeypatch):
    sent = []
    monkeypatch.setattr(Client, "family", property(lambda client: sent.append(client._headers.get("Authorization"))))
    monkeypatch.setenv("DIPTYCH_API_KEY", "secret")
    monkeypatch.setenv("DIPTYCH_URL", "http://mine.invalid:8000/v1")
    for url in ("localhost:8000", "http://mine.invalid:8000", "http://theirs.invalid:8000"):  # none is contacted
        nodes.Loader().load("builtin", url=url)
    assert sent == ["Bearer secret", "Bearer secret", None]


@pytest.mark.parametrize("family", ["z_image", "qwen_image21", "krea2", "tiny-instruct"])
def test_a_part_is_refused_in_every_input_but_its_own(family, nodes, comfy, models, tmp_path, monkeypatch):
    for folder in (comfy.folder / "models").iterdir():
        (folder / family).symlink_to(tmp_path)  # so that every menu offers every file
    monkeypatch.setattr(nodes.LocalEngine, "named", lambda model, options: options["weights"])
    rights = {
        "transformer": "a diffusion model. Choose it as diffusion_model",
        "main": "a diffusion model and a vision tower. Choose it as diffusion_model",
        "text_encoder": "a text encoder. Choose it as text_encoder",
        "vae": "a VAE. Choose it as vae",
        "head": "a language model's head. Choose it as extra_part",
    }
    for part, file in single_files(models(family), tmp_path).items():
        name = f"{family}/{file.name}"
        for chosen in ("diffusion_model", "text_encoder", "vae", "clip_vision", "extra_part"):
            if rights[part].endswith(chosen):
                (path,) = nodes.Loader().load("builtin", **{chosen: name})[0].engine
                assert file.samefile(path)
            else:
                with pytest.raises(CheckpointError, match=f"{name} is chosen as {chosen}, but it holds {rights[part]}"):
                    nodes.Loader().load("builtin", **{chosen: name})


def test_a_file_in_the_wrong_node_is_refused_before_anything_loads(nodes, comfy, z_image, models, tmp_path):
    folder = comfy.folder / "models"
    shutil.copy(single_files(models("z_image"), tmp_path)["vae"], folder / "loras/ae.safetensors")
    with torch.inference_mode(False):
        lora = loras.save(loras.for_every_layer(models("z_image"), "transformer.layers"), tmp_path)
        z_image_controlnet(folder / "vae/steering")
    shutil.copy(lora, folder / "model_patches/ink.safetensors")
    with pytest.raises(CheckpointError, match=r"ae\.safetensors .* a VAE\. Move it to models/vae, .* in the loader"):
        nodes.Lora().add(z_image, "ae.safetensors")
    with pytest.raises(CheckpointError, match=r"ink\.safetensors .* a LoRA\. Move it to models/loras, .* a LoRA node"):
        nodes.ControlNet().add(z_image, "ink.safetensors")
    with pytest.raises(CheckpointError, match=r"as vae, but it holds a ControlNet\. .* in a ControlNet node"):
        nodes.Loader().load("diffusers/z", vae="steering/diffusion_pytorch_model.safetensors")
    (quantized := tmp_path / "dit.gguf").write_bytes(b"GGUF" + bytes(100))
    with pytest.raises(InputError, match=r"dit\.gguf is a GGUF file, but a LoRA must be in safetensors"):
        open_lora(str(quantized))


def test_errors_name_their_cause(nodes, generate, comfy, z_image, models, tmp_path):
    load = nodes.Loader().load
    with pytest.raises(CheckpointError, match=r"gone\.gguf is not in ComfyUI's models/vae"):
        load("diffusers/z", vae="gone.gguf")
    shutil.copy(single_files(models("qwen_image21"), tmp_path)["transformer"], comfy.folder / "models/checkpoints")
    with pytest.raises(CheckpointError, match=r"for another model .* Qwen/Qwen-Image-2\.1.* the loader's model"):
        load(families()["Z-Image"].presets[0], diffusion_model="transformer.safetensors")
    with pytest.raises(CheckpointError, match="diffusers/gone is not in ComfyUI's models"):
        load("diffusers/gone")
    with pytest.raises(CheckpointError, match="No control_net_name is chosen"):
        nodes.ControlNet().add(z_image, "none")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(DiptychError, match="cannot be reached"):
            load("builtin", url=f"http://127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(InputError, match="cannot set 'ray_address'"):
        load("builtin", extra_options='{"ray_address": "auto"}')
    for inputs, message in [
        ({"image": as_tensor(PHOTO), "mask": torch.zeros(1, 64, 64)}, "mask editor"),
        ({"mask": torch.ones(1, 8, 8)}, "none is connected"),
        ({"denoise": 0.5}, "connect one"),
        ({"cfg": 0.5}, "1 for no guidance"),
        ({"extra_fields": '{"images": ["secret.png"]}'}, "cannot set 'images'"),
        ({"extra_fields": "{"}, "not valid JSON"),
    ]:
        with pytest.raises(InputError, match=message):
            generate(z_image, **inputs)
    with pytest.raises(InputError, match="only generates images"):
        nodes.Ask().ask(z_image, "What is this?")
