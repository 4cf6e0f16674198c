"""Z-Image as the engine sees it, and the parsing of its requests."""

from torch import Tensor, nn

from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.layers.weight_loader import WeightLoader, find_weight_loaders
from diptych.models.common.diffusers import random_weight
from diptych.models.common.diffusion import DiffusionParams
from diptych.models.common.memory import activation_bytes, guided_step_tokens
from diptych.models.common.request_parser import RequestParser, or_default
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.z_image.capabilities import CAPABILITIES
from diptych.models.z_image.config import Config
from diptych.models.z_image.dit import PAD_MULTIPLE, padded_length
from diptych.models.z_image.networks import Networks
from diptych.models.z_image.program import ZImageProgram
from diptych.request import Request
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE_IMAGE, DENOISE, ENCODE

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]

_MAX_PROMPT_TOKENS = 512
_GUIDANCE_FIELDS = ("negative_prompt", "cfg_normalization", "cfg_truncation")


class ZImage:
    """Implements `runtime.model.Model`, which describes each member."""

    capabilities = CAPABILITIES
    ar_model = None  # there is no AR phase, and so no KV cache
    max_length = 0
    default_pages_per_seq = 0
    random_weight = staticmethod(random_weight)

    def __init__(self, config: Config, tokenizer: Tokenizer, build_config: BuildConfig) -> None:
        tokenizer.check_fits(config.text_encoder.vocab_size)
        self.config, self.tokenizer = config, tokenizer
        self._im_start, self._im_end = (tokenizer[name] for name in SPECIAL_TOKENS)
        self.networks = Networks(config, build_config)

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        return activation_bytes(self.networks.vae, self.config.transformer.dim, work, tokens)

    def step_tokens(self, request: Request) -> int:
        params = self.program(request).params
        return guided_step_tokens(params.height, params.width)

    def offload_units(self) -> list[OffloadUnit]:
        encoder, dit = self.networks.text_encoder, self.networks.transformer
        return [
            *(OffloadUnit(block, (ENCODE,), streams=True) for block in (*encoder.layers, *dit.context_refiner)),
            *(OffloadUnit(block, (DENOISE,), streams=True) for block in (*dit.noise_refiner, *dit.layers)),
            OffloadUnit(encoder.embed_tokens, ()),  # only a few rows are read
            OffloadUnit(self.networks.vae.decoder, (DECODE_IMAGE,)),
        ]

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return find_weight_loaders(self.networks)

    def weight_views(self) -> list[tuple[nn.Module, nn.Module]]:
        return []

    def view_weight_loaders(self) -> list[dict[str, WeightLoader]]:
        return []

    def uses_cfg(self, scale: float | None = None) -> bool:
        return not self.config.is_turbo if scale is None else scale > 0

    def program(self, request: Request) -> ZImageProgram:
        config = self.config
        parser = RequestParser(request, CAPABILITIES.family)
        height, width = parser.size(16)
        caption_positions, max_rows, max_columns = config.transformer.axes_lens
        if height > 16 * max_rows or width > 16 * max_columns:
            raise InputError(
                f"The size is {width} x {height}, but this model's largest is {16 * max_columns} x {16 * max_rows}."
            )
        steps, guidance = (8, 0.0) if config.is_turbo else (50, 5.0)
        shift = self._default_shift(height * width // 256)
        params = DiffusionParams.resolve(parser, (height, width), steps, guidance, shift)

        # RoPE's first axis must hold the padded caption, which starts at 1, and one more position for the image.
        max_caption_tokens = padded_length(caption_positions - 1) - PAD_MULTIPLE
        embeds = parser.prompt_embeds(config.transformer.cap_feat_dim, max_caption_tokens)
        prompts: list[list[int] | Tensor] = []
        if embeds is None:
            prompts.append(self._tokenize(parser.prompt or "", "prompt", parser))
        else:
            prompts.append(embeds)
            parser.warn_if_set(["prompt", "messages"], "prompt_embeds takes its place")
        if self.uses_cfg(params.guidance):
            prompts.append(self._tokenize(request.negative_prompt or "", "negative prompt", parser))
        else:
            parser.warn_if_set(_GUIDANCE_FIELDS, "guidance_scale is 0")
        normalization = or_default(request.cfg_normalization, 0.0)
        truncation = or_default(request.cfg_truncation, 1.0)
        return ZImageProgram(config, self.networks, params, prompts, normalization, truncation)

    def _default_shift(self, image_tokens: int) -> float:
        """Return the timestep shift. With dynamic shifting, its `mu` is linear in the number of image tokens."""
        scheduler = self.config.scheduler
        token_range = max(scheduler.max_image_seq_len - scheduler.base_image_seq_len, 1)
        fraction = (image_tokens - scheduler.base_image_seq_len) / token_range
        return scheduler.shift_for(scheduler.base_shift + fraction * (scheduler.max_shift - scheduler.base_shift))

    def _tokenize(self, text: str, name: str, parser: RequestParser) -> list[int]:
        """Wrap `text` in Qwen3's chat template as one user turn. As in the publisher's code, truncation comes last."""
        encode, im_start = self.tokenizer.encode_literally, self._im_start
        ids = [im_start, *encode(f"user\n{text}"), self._im_end, *encode("\n"), im_start, *encode("assistant\n")]
        if len(ids) > _MAX_PROMPT_TOKENS:
            parser.warnings.append(
                f"The {name} is truncated: with its template it has {len(ids)} tokens, "
                f"and Z-Image reads {_MAX_PROMPT_TOKENS}."
            )
        return ids[:_MAX_PROMPT_TOKENS]
