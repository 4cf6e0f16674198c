"""Krea 2 as the engine sees it, and the parsing of its requests."""

from torch import Tensor

from diptych.errors import InputError
from diptych.kernels.sampling import SamplingParams
from diptych.layers.build_config import BuildConfig
from diptych.models.common.controls import Controls
from diptych.models.common.diffusion import DiffusionParams
from diptych.models.common.request_parser import RequestParser, as_tensor, or_default
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.common.vae import activation_bytes
from diptych.models.krea2 import FAMILY, REWRITING_FIELDS, Krea2Fields
from diptych.models.krea2.config import Config
from diptych.models.krea2.dit import NORM_WEIGHT
from diptych.models.krea2.networks import Networks
from diptych.models.krea2.program import Krea2Program, Prompt
from diptych.models.krea2.rewriting import DEFAULT_MAX_NEW_TOKENS, DEFAULT_SAMPLING, Rewriting
from diptych.models.krea2.template import MAX_TEXT_TOKENS, REWRITING_SYSTEM_PROMPT, SUFFIX_TOKENS, Template
from diptych.request import Request
from diptych.runtime.model import Model
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL

_TURBO_MU = 1.15  # Turbo was distilled with this shift at every size
# The side of a square of the largest area. Raw's shift grows exponentially with the area, and is near 80 here, so
# that only the last of its steps leave the highest noise levels.
_LARGEST_SIDE = 3072


class Krea2(Model):
    """The text encoder is also the AR model, so rewriting a prompt takes no further weights."""

    family = FAMILY
    max_length = 4096  # a long system prompt, the user's prompt, and the new one
    default_pages_per_seq = 384  # half of a request that rewrites, since most requests need none
    networks: Networks

    def __init__(self, config: Config, tokenizer: Tokenizer, build_config: BuildConfig) -> None:
        tokenizer.check_fits(config.text_encoder.text_config.vocab_size)
        self.config, self.tokenizer, self.template = config, tokenizer, Template(tokenizer)
        self.networks = Networks(config, build_config)
        self.ar_model = None if build_config.phase == "denoise" else self.networks.text_encoder

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        encoder = self.networks.text_encoder
        if work in (PREFILL, DECODE) or not self.networks.denoises:
            return encoder.activation_bytes(self.max_length)
        usual = activation_bytes(self.networks.vae, self.config.transformer.width, work, tokens)
        if work == ENCODE:
            return max(usual, self.networks.transformer.text_fusion.activation_bytes(MAX_TEXT_TOKENS))
        return usual

    def step_tokens(self, request: Request) -> int:
        return 2 * self.program(request).branch_tokens  # as with guidance

    def offload_units(self) -> list[OffloadUnit]:
        units = self.networks.text_encoder.offload_units()
        if self.networks.denoises:
            dit, vae = self.networks.transformer, self.networks.vae
            fusion_blocks = (*dit.text_fusion.layerwise_blocks, *dit.text_fusion.refiner_blocks)
            units += [OffloadUnit(block, (ENCODE,), streams=True) for block in fusion_blocks]
            units += [OffloadUnit(block, (DENOISE,), streams=True) for block in dit.transformer_blocks]
            units += [OffloadUnit(vae.encoder, (ENCODE,)), OffloadUnit(vae.decoder, (DECODE_IMAGE,))]
        return units

    @staticmethod
    def random_weight(name: str, noise: Tensor) -> Tensor:
        if name.startswith("transformer.") and NORM_WEIGHT.search(name):
            return noise.mul_(0.02)
        return Model.random_weight(name, noise)

    def uses_cfg(self, scale: float | None = None) -> bool:
        return not self.config.is_distilled if scale is None else scale > 0

    def program(self, request: Request) -> Krea2Program:
        config = self.config
        parser = RequestParser(request, FAMILY.name)
        steps, guidance = (8, 0.0) if config.is_distilled else (28, 4.5)
        controls = Controls.parse(request, parser.images, steps, parser.warnings.append, FAMILY.default_strength)
        height, width = self._parse_size(parser, controls)
        if config.is_distilled:
            shift = config.scheduler.shift_for(_TURBO_MU)
        else:
            shift = config.scheduler.shift_for_tokens(height * width // 256)
        params = DiffusionParams.resolve(parser, controls, (height, width), config.vae.z_dim, guidance, shift)
        if config.is_distilled and params.guidance == 1:
            parser.warnings.append(
                "guidance_scale 1 turns guidance on for Krea 2, which doubles the time, and Turbo was trained "
                "without it. ComfyUI's cfg 1 is guidance_scale 0 here."
            )

        limit = or_default(request.max_sequence_length, MAX_TEXT_TOKENS)
        if not SUFFIX_TOKENS < limit <= MAX_TEXT_TOKENS:
            raise InputError(
                f"max_sequence_length is {limit}, but for Krea 2 it should be from {SUFFIX_TOKENS + 1} to "
                f"{MAX_TEXT_TOKENS}. It counts the {SUFFIX_TOKENS} tokens that the template puts after the prompt."
            )
        prompt, rewriting = self._parse_positive_prompt(parser, limit)
        prompts = [prompt]
        if not self.uses_cfg(params.guidance):
            parser.warn_if_set(["negative_prompt", "negative_prompt_embeds", "cfg_truncation"], "guidance_scale is 0")
        elif (embeds := self._parse_embeds(parser, "negative_prompt_embeds", ["negative_prompt"])) is not None:
            prompts.append(embeds)
        else:
            prompts.append(self._parse_prompt(parser, request.negative_prompt or "", "negative prompt"))
        return Krea2Program(params, self.networks, self.template, prompts, rewriting)

    def _parse_size(self, parser: RequestParser, controls: Controls) -> tuple[int, int]:
        """Return the height and width to denoise at. By default they follow the input image."""
        request, image = parser.request, controls.source.image if controls.source else None
        if image is not None and (controls.keeps_source_size or not (request.height or request.aspect_ratio)):
            return parser.size_of_image(image, warn=not controls.keeps_source_size)
        height, width = parser.size(16, round_up=True)
        if height * width > _LARGEST_SIDE**2:
            raise InputError(
                f"The size is {width} x {height}, but Krea 2 makes at most as many pixels as {_LARGEST_SIDE} x "
                f"{_LARGEST_SIDE}. It was trained on sides of up to 2048."
            )
        return height, width

    def _parse_positive_prompt(self, parser: RequestParser, limit: int) -> tuple[Prompt, Rewriting | None]:
        """Return the prompt of at most `limit` tokens, and what the AR phase is to do with it."""
        replaced = ["prompt", "messages", "reasoning", "rewrite_prompt", *REWRITING_FIELDS]
        if (embeds := self._parse_embeds(parser, "prompt_embeds", replaced)) is not None:
            return embeds, None
        text = parser.prompt(lambda text: self.template.dit_tokens(text) <= limit) or ""
        if (rewriting := self._parse_rewriting(parser, text)) is not None:
            return self.template.for_encoding(text, limit), rewriting  # it stands in for the new prompt's length
        if rewritten := (parser.request.reasoning or "").strip():
            return self._parse_prompt(parser, rewritten, "rewritten prompt in reasoning"), None
        return self._parse_prompt(parser, text, "prompt"), None

    def _parse_embeds(self, parser: RequestParser, name: str, replaced: list[str]) -> Tensor | None:
        """Return the text encoder's `[tokens, layers, width]` in the field `name`, or None if it is not set."""
        if getattr(parser.request, name) is None:
            return None
        if as_tensor(getattr(parser.request, name), name).ndim == 4:  # its padding would be read as text
            raise InputError(
                f"{name} has a batch dimension, as diffusers gives it with padding, but {FAMILY.name} takes "
                f"[tokens, layers, width] without padding. Pass {name}[{name}_mask]."
            )
        config, limit = self.config.transformer, parser.request.max_sequence_length
        embeds = parser.embeds(name, (config.num_text_layers, config.text_hidden_dim), MAX_TEXT_TOKENS)
        parser.warn_if_set(replaced, f"{name} is given")
        if embeds is not None and limit is not None and len(embeds) > limit:
            parser.warn_if_set(["max_sequence_length"], f"{name} is never cut")
        return embeds

    def _parse_prompt(self, parser: RequestParser, text: str, name: str) -> list[int]:
        """Return the ids of a prompt in its template. Only `max_sequence_length` cuts it."""
        limit, tokens = parser.request.max_sequence_length, self.template.dit_tokens(text)
        if limit is None and tokens > MAX_TEXT_TOKENS:
            raise InputError(
                f"The {name} has {tokens} tokens with its template, and Krea 2 reads at most {MAX_TEXT_TOKENS}. "
                f"Shorten it, or set max_sequence_length to {MAX_TEXT_TOKENS} or less to cut off its end."
            )
        if limit is not None and tokens > limit:
            parser.warnings.append(
                f"The {name} is truncated: with its template it has {tokens} tokens, "
                f"and max_sequence_length is {limit}."
            )
        return self.template.for_encoding(text, limit)

    def _parse_rewriting(self, parser: RequestParser, prompt: str) -> Rewriting | None:
        """Return what the AR phase is to do, or None if the request has none."""
        request = parser.request
        if request.reasoning is not None:  # an empty one too, or its record would be sampled again
            parser.warn_if_set(REWRITING_FIELDS, "reasoning takes the place of the rewritten prompt")
            return None
        if not Krea2Fields.of(request).rewrite_prompt:
            parser.warn_if_set(REWRITING_FIELDS, "rewrite_prompt is off")
            return None
        if not self.config.text_encoder.tie_word_embeddings:
            raise InputError(
                "rewrite_prompt needs a text encoder whose LM head is its embedding table, as the published one's is, "
                "but this one's tie_word_embeddings is false."
            )
        if not prompt.strip():
            raise InputError("rewrite_prompt needs a prompt, since the rewriter does not see the input image.")
        ids = self.template.for_rewriting(prompt, or_default(request.system_prompt, REWRITING_SYSTEM_PROMPT))
        max_new_tokens = or_default(request.max_new_tokens, DEFAULT_MAX_NEW_TOKENS)
        if len(ids) + max_new_tokens > self.max_length:
            raise InputError(
                f"The prompt and the system prompt have {len(ids)} tokens, and max_new_tokens is {max_new_tokens}, "
                f"but rewriting has room for {self.max_length} in all. Shorten one of them, or lower max_new_tokens."
            )
        public_length = len(self.template.system_turn(REWRITING_SYSTEM_PROMPT)) if request.system_prompt is None else 0
        given = request.model_dump(include=set(SamplingParams._fields), exclude_none=True)
        return Rewriting(prompt, ids, public_length, DEFAULT_SAMPLING._replace(**given), max_new_tokens)
