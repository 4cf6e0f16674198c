"""Z-Image as the engine sees it, and the parsing of its requests."""

from PIL import Image
from torch import Tensor

from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.models.common.controls import Controls
from diptych.models.common.diffusion import DiffusionParams
from diptych.models.common.request_parser import RequestParser, or_default
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.common.vae import activation_bytes
from diptych.models.z_image import FAMILY
from diptych.models.z_image.config import Config
from diptych.models.z_image.controlnet import ControlNetConfig
from diptych.models.z_image.dit import PAD_MULTIPLE, padded_length
from diptych.models.z_image.networks import Networks
from diptych.models.z_image.program import Steering, ZImageProgram
from diptych.request import Request
from diptych.runtime.model import Model
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE_IMAGE, DENOISE, ENCODE
from diptych.utils.images import open_image

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]

_UNDISTILLED_CONTROL_STEPS = 25  # as in the ControlNet publisher's examples
_GUIDANCE_FIELDS = ("negative_prompt", "negative_prompt_embeds", "cfg_normalization", "cfg_truncation")


class ZImage(Model):
    """Z-Image has no AR phase, and so no KV cache."""

    family = FAMILY
    networks: Networks

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        build_config: BuildConfig,
        controlnet: ControlNetConfig | None = None,
    ) -> None:
        tokenizer.check_fits(config.text_encoder.vocab_size)
        self.config, self.tokenizer = config, tokenizer
        self._im_start, self._im_end = (tokenizer[name] for name in SPECIAL_TOKENS)
        self.networks = Networks(config, build_config, controlnet)
        # RoPE's first axis must hold the padded caption, which starts at 1, and one more position for the image.
        self._max_prompt_tokens = padded_length(config.transformer.axes_lens[0] - 1) - PAD_MULTIPLE

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        return activation_bytes(self.networks.vae, self.config.transformer.dim, work, tokens)

    def step_tokens(self, request: Request) -> int:
        return 2 * self.program(request).branch_tokens  # as with guidance

    def offload_units(self) -> list[OffloadUnit]:
        *encoder_layers, embedding = self.networks.text_encoder.offload_units()
        dit = self.networks.transformer
        return [
            *encoder_layers,
            *(OffloadUnit(block, (ENCODE,), streams=True) for block in dit.context_refiner),
            *(OffloadUnit(block, (DENOISE,), streams=True) for block in self.networks.denoising_blocks()),
            embedding,
            OffloadUnit(self.networks.vae.encoder, (ENCODE,)),
            OffloadUnit(self.networks.vae.decoder, (DECODE_IMAGE,)),
        ]

    def uses_cfg(self, scale: float | None = None) -> bool:
        return not self.config.is_turbo if scale is None else scale > 0

    def program(self, request: Request) -> ZImageProgram:
        config = self.config
        parser = RequestParser(request, FAMILY.name)
        steps, guidance = (8, 0.0) if config.is_turbo else (50, 5.0)
        steering = self._parse_steering(parser)
        if steering is not None and steering.scale > 0 and steering.controlnet.config.is_undistilled:
            steps = max(steps, _UNDISTILLED_CONTROL_STEPS)
        controls = Controls.parse(request, parser.images, steps, parser.warnings.append, FAMILY.default_strength)
        size = self._parse_size(parser, controls, steering.image if steering else None)
        shift = self._default_shift(size[0] * size[1] // 256)
        params = DiffusionParams.resolve(parser, controls, size, config.transformer.in_channels, guidance, shift)
        if config.is_turbo and params.guidance == 1:
            parser.warnings.append(
                "guidance_scale 1 turns guidance on for Z-Image, which doubles the time, and Turbo was trained "
                "without it. ComfyUI's cfg 1 is guidance_scale 0 here."
            )

        most = self._max_prompt_tokens
        limit = request.max_sequence_length or most
        if limit > most:
            raise InputError(f"max_sequence_length is {limit}, but this model's position table holds {most} tokens.")
        prompt = parser.prompt(lambda text: len(self._prompt_ids(text)) <= limit)
        prompts = [self._parse_prompt(parser, prompt, "prompt_embeds", ["prompt", "messages"])]
        if self.uses_cfg(params.guidance):
            prompts.append(
                self._parse_prompt(parser, request.negative_prompt, "negative_prompt_embeds", ["negative_prompt"])
            )
        else:
            parser.warn_if_set(_GUIDANCE_FIELDS, "guidance_scale is 0")
        return ZImageProgram(params, config, self.networks, prompts, steering)

    def _parse_steering(self, parser: RequestParser) -> Steering | None:
        """Return how the ControlNet steers, or None if the request gives it nothing to read."""
        request, controlnet = parser.request, self.networks.controlnet
        if controlnet is None and request.control_image is not None:
            raise InputError("control_image needs a ControlNet; start the engine with the option controlnet.")
        inpaints = controlnet is not None and controlnet.inpaints and request.mask is not None
        if controlnet is None or (request.control_image is None and not inpaints):
            parser.warn_if_set(["control_scale"], "there is no control_image")
            return None
        if controlnet.config.is_for_turbo not in (None, self.config.is_turbo):
            trained_for = "Z-Image-Turbo" if controlnet.config.is_for_turbo else "Z-Image"
            parser.warnings.append(
                f"{controlnet.config.name} was trained for Tongyi-MAI/{trained_for}, not this model."
            )
        image = None
        if request.control_image is not None:
            image = open_image(request.control_image, "The control image", parser.warnings.append)
        scale = or_default(request.control_scale, controlnet.config.default_scale)
        return Steering(controlnet, scale, image, inpaints)

    def _parse_size(
        self, parser: RequestParser, controls: Controls, control_image: Image.Image | None
    ) -> tuple[int, int]:
        """Return the height and width to denoise at. By default they follow the input image, or the control image."""
        request, image = parser.request, controls.source.image if controls.source else control_image
        _, max_rows, max_columns = self.config.transformer.axes_lens
        if image is not None and (controls.keeps_source_size or not (request.height or request.aspect_ratio)):
            largest = 16 * max_rows, 16 * max_columns
            height, width = parser.size_of_image(image, warn=not controls.keeps_source_size, largest=largest)
            if controls.source is not None and control_image is not None:
                result_size = (image.height, image.width) if controls.keeps_source_size else (height, width)
                parser.warn_if_stretched("The control image", control_image, result_size)
            return height, width
        height, width = parser.size(16)
        if control_image is not None:
            parser.warn_if_stretched("The control image", control_image, (height, width))
        if height > 16 * max_rows or width > 16 * max_columns:
            raise InputError(
                f"The size is {width} x {height}, but this model's largest is {16 * max_columns} x {16 * max_rows}."
            )
        return height, width

    def _parse_prompt(
        self, parser: RequestParser, text: str | None, embeds_name: str, names: list[str]
    ) -> list[int] | Tensor:
        """Return the request's embeddings of a prompt if it has any, and otherwise the ids of `text`.

        Only `max_sequence_length` cuts a prompt. As in the publisher's code, it does so after the template is added.
        """
        limit, most = parser.request.max_sequence_length, self._max_prompt_tokens
        if (embeds := parser.embeds(embeds_name, (self.config.transformer.cap_feat_dim,), most)) is not None:
            parser.warn_if_set(names, f"{embeds_name} takes its place")
            if limit is not None and len(embeds) > limit:
                parser.warn_if_set(["max_sequence_length"], f"{embeds_name} is never cut")
            return embeds
        ids, name = self._prompt_ids(text or ""), names[0].replace("_", " ")
        if limit is None and len(ids) > most:
            raise InputError(
                f"The {name} has {len(ids)} tokens with its template, and Z-Image reads at most {most}. "
                f"Shorten it, or set max_sequence_length to {most} or less to cut off its end."
            )
        if limit is not None and len(ids) > limit:
            parser.warnings.append(
                f"The {name} is truncated: with its template it has {len(ids)} tokens, "
                f"and max_sequence_length is {limit}."
            )
        return ids[:limit]

    def _prompt_ids(self, text: str) -> list[int]:
        """Return the ids of a text in Qwen3's chat template, as one user turn."""
        encode, im_start = self.tokenizer.encode_literally, self._im_start
        return [im_start, *encode(f"user\n{text}"), self._im_end, *encode("\n"), im_start, *encode("assistant\n")]

    def _default_shift(self, image_tokens: int) -> float:
        """Return the timestep shift. With dynamic shifting, its `mu` is linear in the number of image tokens."""
        scheduler = self.config.scheduler
        token_range = max(scheduler.max_image_seq_len - scheduler.base_image_seq_len, 1)
        fraction = (image_tokens - scheduler.base_image_seq_len) / token_range
        return scheduler.shift_for(scheduler.base_shift + fraction * (scheduler.max_shift - scheduler.base_shift))
