"""The nodes, as classes of ComfyUI's first node API. Their docstrings are the descriptions that its page shows."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from diptych.comfyui import model_folders, progress, settings
from diptych.comfyui.engines import LocalEngine
from diptych.comfyui.file_inputs import chosen_file
from diptych.comfyui.model_folders import NONE
from diptych.comfyui.remote import RemoteEngine
from diptych.comfyui.tensors import Latents, from_images, to_images, to_masks
from diptych.config.options import Options
from diptych.errors import InputError
from diptych.family import families, no_effect
from diptych.loader.checkpoint import BUILT_IN
from diptych.request import MAX_SIDE, NUM_SEEDS, Request, image_seed, schema_of
from diptych.result import Result
from diptych.utils.checksums import stamp_of

MODEL, LATENT = "DIPTYCH_MODEL", "DIPTYCH_LATENT"  # the types of our own sockets
AUTO = "auto"

Inputs = dict[str, dict[str, Any]]

_NODE_ID = {"node_id": "UNIQUE_ID"}
_PARTS = {
    "diffusion_model": "The DiT, or a file with all parts. With none, it is the model's own.",
    "text_encoder": "With none, it is the model's own.",
    "vae": "With none, it is the model's own.",
    "clip_vision": "A vision tower that is a file of its own.",
    "extra_part": "One more file, such as a language model's head.",
}


@dataclasses.dataclass(frozen=True)
class Model:
    """The value of a DIPTYCH_MODEL socket: an engine, and what the nodes after the loader have added."""

    engine: LocalEngine | RemoteEngine
    loras: tuple[tuple[str, float], ...] = ()  # as the engine names them, with their strengths
    controlnet: str | None = None
    control_images: Tensor | None = None
    control_strength: float | None = None

    def run(self, requests: Sequence[Mapping[str, Any]], node_id: str | None) -> list[Result]:
        """Run requests with the LoRAs, one after another, once all their fields have been checked."""
        names, scales = zip(*self.loras, strict=True) if self.loras else (None, None)
        checked = [Request(**fields, lora=names, lora_scale=scales) for fields in requests]

        def work(engine: Any) -> list[Result]:
            count = len(checked)
            return [progress.follow(engine.stream(each), node_id, number, count) for number, each in enumerate(checked)]

        with settings.flags_explained():
            return self.engine.run(work, self.controlnet, has_mask=checked[0].mask is not None)


def _menu(choices: Sequence[str], tooltip: str) -> tuple[list[str], dict[str, Any]]:
    return list(choices), {"tooltip": tooltip}


def _text(tooltip: str, multiline: bool = False) -> tuple[str, dict[str, Any]]:
    return "STRING", {"default": "", "multiline": multiline, "tooltip": tooltip}


def _number(default: float, least: float, most: float, step: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    kind = "INT" if isinstance(default, int) else "FLOAT"
    return kind, {"default": default, "min": least, "max": most, "step": step, "tooltip": tooltip}


def _choices(field: str) -> list[str]:
    return (schema_of(field, "string") or {})["enum"]


def _stamp(input_name: str, name: str | None) -> str:
    """Return what changes when a chosen file is replaced, so that ComfyUI does not reuse the old outputs."""
    path = model_folders.files(input_name).get(name or NONE)
    return repr(path and stamp_of(path))


_SEED = ("INT", {"default": 0, "min": 0, "max": NUM_SEEDS - 1, "control_after_generate": True})


class _Node:
    CATEGORY = "Diptych"
    TITLE: typing.ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.DESCRIPTION = cls.__doc__  # type: ignore[attr-defined]


class Loader(_Node):
    """Names a model: your own files, a folder, a hub id or a running server. It loads at its first run, and stays."""

    TITLE, FUNCTION = "Diptych Loader", "load"
    RETURN_TYPES, RETURN_NAMES = (MODEL,), ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        presets = [preset for family in families().values() for preset in family.presets]
        formats = typing.get_args(typing.get_args(Options.model_fields["quantization"].annotation)[0])
        models = [BUILT_IN, *presets, *model_folders.models()]
        return {
            "required": {
                "model": _menu(models, "The model that the files belong to. Parts without a file are fetched.")
            },
            "optional": {
                **{part: _menu([NONE, *model_folders.files(part)], tooltip) for part, tooltip in _PARTS.items()},
                "tokenizer": _menu([AUTO, *model_folders.tokenizers()], "auto is a GGUF file's own, or ComfyUI's."),
                "quantization": _menu([AUTO, *formats], "auto is the most exact that fits."),
                "hub_id": _text("Another model on the Hugging Face Hub, in place of the menu's."),
                "url": _text("A running `diptych serve`, in place of the menu's model."),
                "extra_options": _text('Engine options as JSON, such as {"cache_backend": "spectrum"}.'),
            },
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return " ".join(_stamp(part, inputs.get(part)) for part in _PARTS)

    def load(
        self,
        model: str,
        tokenizer: str = AUTO,
        quantization: str = AUTO,
        hub_id: str = "",
        url: str = "",
        extra_options: str = "",
        **parts: str,
    ) -> tuple[Model]:
        parts = {part: name for part, name in parts.items() if name != NONE}
        options = settings.extra_options(extra_options)
        if quantization != AUTO:
            options["quantization"] = quantization
        if url := url.strip():
            if parts or options or hub_id.strip() or tokenizer != AUTO:
                raise InputError(
                    "A server has its own model and options. Clear url, or reset the loader's other inputs."
                )
            return (Model(RemoteEngine(url)),)

        model = hub_id.strip() or model_folders.find_model(model)
        if parts:
            options["weights"] = [chosen_file(part, name) for part, name in sorted(parts.items())]
        if tokenizer != AUTO:
            options["tokenizer"] = str(model_folders.tokenizers().get(tokenizer, tokenizer))
        elif parts and not parts.get("text_encoder", "").lower().endswith(".gguf"):
            bundled = model_folders.bundled_tokenizer(model)
            options["tokenizer"] = bundled and str(bundled)
        with settings.flags_explained():
            return (Model(LocalEngine.named(model, options)),)


class Lora(_Node):
    """Adds a LoRA. Chain several of these nodes to stack them. The model is not loaded again."""

    TITLE, FUNCTION = "Diptych LoRA", "add"
    RETURN_TYPES, RETURN_NAMES = (MODEL,), ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": (MODEL,),
                "lora_name": _menu([NONE, *model_folders.files("lora_name")], "A file in models/loras."),
                "strength": _number(1.0, -100, 100, 0.01, "It applies to the text encoder too."),
            },
            "optional": {"served_name": _text("With a server: the name under which it offers the LoRA.")},
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return _stamp("lora_name", inputs.get("lora_name"))

    def add(self, model: Model, lora_name: str, strength: float = 1.0, served_name: str = "") -> tuple[Model]:
        is_remote = isinstance(model.engine, RemoteEngine)
        if strength == 0 or (lora_name == NONE and not served_name):
            return (model,)
        if is_remote and not served_name:
            raise InputError("A server applies only the LoRAs that it offers. Write the name of one as served_name.")
        if not is_remote and lora_name == NONE:
            raise InputError("served_name is for a server, but the loader has no url. Choose a file as lora_name.")
        source = served_name if is_remote else chosen_file("lora_name", lora_name)
        return (dataclasses.replace(model, loras=(*model.loras, (source, strength))),)


class ControlNet(_Node):
    """Adds a ControlNet, and the edges, depth or pose that it follows. For inpainting it needs no image."""

    TITLE, FUNCTION = "Diptych ControlNet", "add"
    RETURN_TYPES, RETURN_NAMES = (MODEL,), ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        names = [NONE, *model_folders.files("control_net_name")]
        return {
            "required": {
                "model": (MODEL,),
                "control_net_name": _menu(names, "A file in models/model_patches or models/controlnet."),
                "strength": _number(1.0, 0, 10, 0.01, "How strongly it steers."),
            },
            "optional": {"image": ("IMAGE",)},
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return _stamp("control_net_name", inputs.get("control_net_name"))

    def add(
        self, model: Model, control_net_name: str, strength: float = 1.0, image: Tensor | None = None
    ) -> tuple[Model]:
        family, is_remote = model.engine.family, isinstance(model.engine, RemoteEngine)
        if "controlnet" not in family.options:
            raise InputError(f"{family.name} has no ControlNet; remove this node.")
        if model.control_strength is not None:
            raise InputError("A model takes one ControlNet, and this one has it already; remove one of the two nodes.")
        if is_remote and control_net_name != NONE:
            raise InputError("A server uses the ControlNet that it was started with; set control_net_name to none.")
        path = None if is_remote else chosen_file("control_net_name", control_net_name)
        return (dataclasses.replace(model, controlnet=path, control_images=image, control_strength=strength),)


class Generate(_Node):
    """Generates, edits or inpaints images. A setting of 0 takes the model's default."""

    TITLE, FUNCTION = "Diptych Generate", "generate"
    RETURN_TYPES = ("IMAGE", "STRING", "MASK", LATENT)
    RETURN_NAMES = ("image", "reasoning", "transparency", "latent")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        by_default = "0 follows the input image, or lets the model choose."
        return {
            "required": {
                "model": (MODEL,),
                "prompt": _text("What to draw, or how to change the image.", multiline=True),
                "negative_prompt": _text("What guidance steers away from. It needs a cfg above 1.", multiline=True),
                "seed": _SEED,
                "steps": _number(0, 0, 1000, 1, "The steps that run. 0 is the model's default."),
                "cfg": _number(0.0, 0, 100, 0.1, "1 is no guidance. 0 is the model's default."),
                "sampler_name": _menu(_choices("sampler"), "The solver that takes the steps."),
                "scheduler": _menu([AUTO, *_choices("scheduler")], "auto is the publisher's schedule."),
                "denoise": _number(1.0, 0.01, 1, 0.01, "Below 1, denoising starts from the image or the latent."),
                "width": _number(0, 0, MAX_SIDE, 16, by_default),
                "height": _number(0, 0, MAX_SIDE, 16, by_default),
                "batch_size": _number(1, 1, 64, 1, "The number of results for each input image."),
            },
            "optional": {
                "image": (
                    "IMAGE",
                    {"tooltip": "The image to edit or to start from. Each of a batch gets its results."},
                ),
                "mask": ("MASK", {"tooltip": "What to repaint in the image."}),
                "reference": ("IMAGE", {"tooltip": "Further images for an edit. The model reads all of a batch."}),
                "reference_2": ("IMAGE", {"tooltip": "Further images, which may have another size."}),
                "latent": (LATENT, {"tooltip": "An earlier result to start from. It is resized to width and height."}),
                "shift": _number(0.0, 0, 100, 0.01, "The shift of the schedule. 0 is the model's default."),
                "previews": _number(
                    2, 0, 8, 1, "How many previews of each image to show. Each costs a pass of the VAE."
                ),
                "extra_fields": _text('Request fields as JSON, such as {"bot_task": "image"}.'),
            },
            "hidden": _NODE_ID,
        }

    def generate(
        self,
        model: Model,
        prompt: str,
        negative_prompt: str = "",
        seed: int = 0,
        steps: int = 0,
        cfg: float = 0,
        sampler_name: str = "euler",
        scheduler: str = AUTO,
        denoise: float = 1,
        width: int = 0,
        height: int = 0,
        batch_size: int = 1,
        image: Tensor | None = None,
        mask: Tensor | None = None,
        reference: Tensor | None = None,
        reference_2: Tensor | None = None,
        latent: Latents | None = None,
        shift: float = 0,
        previews: int = 2,
        extra_fields: str = "",
        node_id: str | None = None,
    ) -> tuple[Tensor, str, Tensor, Latents]:
        family, warnings = model.engine.family, []
        if cfg == 1 and negative_prompt:  # the engine would state its guidance_scale, which may count from 0
            warnings.append(no_effect(["negative_prompt"], "cfg is 1"))
            negative_prompt = ""
        if latent is not None and not (width or height):
            width, height = latent.size
        fields: dict[str, Any] = {
            "prompt": prompt,
            "sampler": sampler_name,
            "scheduler": None if scheduler == AUTO else scheduler,
            "flow_shift": shift or None,
            "width": width or None,
            "height": height or None,
            "n": batch_size,
            "partial_images": previews,
            "return_latents": True,
            "control_scale": model.control_strength,
            **settings.guidance_fields(cfg, negative_prompt, family),
            **settings.schedule_fields(steps, denoise),
        }
        extra = settings.extra_fields(extra_fields, [*fields, "seed", "latents"])
        fields["generator_device"] = "cpu"  # where ComfyUI draws its noise, so that a seed means the same
        if mask is not None:
            fields |= {"mask_channel": "luminance", "soft_mask": True}
        fields |= extra

        images, references = to_images(image), [*to_images(reference), *to_images(reference_2)]
        if not images and mask is not None:
            raise InputError("The mask says where to repaint an image, but none is connected.")
        if latent is not None and (images or references):
            raise InputError("Denoising starts from either an image or a latent; disconnect one of them.")
        if denoise < 1 and not (images or references) and latent is None:
            raise InputError("A denoise below 1 starts from an image or a latent; connect one, or set denoise to 1.")
        if denoise == 1 and mask is None:
            can_only_start_from_image = bool(images) and family.default_strength is not None
            if can_only_start_from_image or latent is not None:
                warnings.append(no_effect(["image" if latent is None else "latent"], "denoise 1 keeps nothing of it"))
            else:
                del fields["strength"]  # so that the images are only read, as in an edit

        batches: dict[str, Sequence[Any]] = {
            "images": [[each, *references] for each in images] or [references],
            "mask": to_masks(mask, images[0].size) if images else [],
            "control_image": to_images(model.control_images),
        }
        if latent is not None:
            batches["latents"] = [each.repeat(batch_size, 1, 1, 1) for each in latent.values]
        requests = [
            fields | inputs | {"seed": image_seed(seed, number * batch_size)}
            for number, inputs in enumerate(_by_item(batches))
        ]
        results = model.run(requests, node_id)

        text = "\n\n".join(result.text for result in results if result.text)
        progress.report(node_id, text, [*warnings, *(warning for result in results for warning in result.warnings)])
        pixels, transparency = from_images([each for result in results for each in result.images])
        latents = torch.cat([result.latents for result in results if result.latents is not None])
        return pixels, text, transparency, Latents(latents, (pixels.shape[2], pixels.shape[1]))


def _by_item(batches: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Return the values for each item of the largest batch. As in ComfyUI, smaller batches repeat."""
    count = max(map(len, batches.values()))
    return [{name: batch[item % len(batch)] for name, batch in batches.items() if batch} for item in range(count)]


class Ask(_Node):
    """Answers a question about images, with a model that writes text."""

    TITLE, FUNCTION = "Diptych Ask", "ask"
    RETURN_TYPES, RETURN_NAMES = ("STRING",), ("answer",)
    OUTPUT_NODE = True  # it shows the answer itself

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": (MODEL,),
                "question": _text("What to ask.", multiline=True),
                "seed": _SEED,
                "max_new_tokens": _number(0, 0, 2**15, 1, "The longest answer. 0 is the model's default."),
            },
            "optional": {
                "image": ("IMAGE", {"tooltip": "The model reads all of a batch, and gives one answer."}),
                "extra_fields": _text('Request fields as JSON, such as {"temperature": 0}.'),
            },
            "hidden": _NODE_ID,
        }

    def ask(
        self,
        model: Model,
        question: str,
        seed: int = 0,
        max_new_tokens: int = 0,
        image: Tensor | None = None,
        extra_fields: str = "",
        node_id: str | None = None,
    ) -> tuple[str]:
        fields = {
            "prompt": question,
            "images": to_images(image),
            "seed": seed,
            "max_new_tokens": max_new_tokens or None,
        }
        fields |= settings.extra_fields(extra_fields, fields)
        (result,) = model.run([fields | {"output": "text"}], node_id)
        progress.report(node_id, result.text, result.warnings)
        return (result.text,)


class Unload(_Node):
    """Frees a model's GPU memory and host memory. Pass an image through it to do so once that image is made."""

    TITLE, FUNCTION = "Diptych Unload", "unload"
    RETURN_TYPES, RETURN_NAMES = ("IMAGE",), ("image",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        keep = {"default": False, "tooltip": "Keep the weights in host memory, from which they return sooner."}
        return {"required": {"model": (MODEL,), "keep_in_ram": ("BOOLEAN", keep)}, "optional": {"image": ("IMAGE",)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return float("nan")  # which equals nothing, so the node always runs

    def unload(self, model: Model, keep_in_ram: bool = False, image: Tensor | None = None) -> tuple[Tensor | None]:
        if isinstance(model.engine, RemoteEngine):
            raise InputError("A server keeps its model loaded. Remove this node, and start it with --idle-sleep.")
        if keep_in_ram:
            model.engine.sleep()
        else:
            model.engine.close()
        return (image,)


NODE_CLASS_MAPPINGS = {f"Diptych{node.__name__}": node for node in _Node.__subclasses__()}
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}
