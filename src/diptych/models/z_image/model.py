"""The family as the engine sees it; `diptych.runtime.model.Model` describes each member."""

from torch import Tensor, nn

from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.layers.weight_loader import WeightLoader, find_weight_loaders
from diptych.models.common.diffusers import random_weight
from diptych.models.common.diffusion import DiffusionParams, RequestParser, activation_bytes, given
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.z_image.capabilities import CAPABILITIES
from diptych.models.z_image.config import Config
from diptych.models.z_image.dit import padded_length
from diptych.models.z_image.program import Networks, ZImageProgram
from diptych.request import Request
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE_IMAGE, DENOISE, ENCODE

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]

_LONGEST_PROMPT = 512
_FOR_GUIDANCE = ("negative_prompt", "cfg_normalization", "cfg_truncation")


class ZImage:
    capabilities = CAPABILITIES
    transformer, max_length, usual_pages = None, 0, 0
    random_weight = staticmethod(random_weight)

    def __init__(self, config: Config, tokenizer: Tokenizer, build_config: BuildConfig) -> None:
        tokenizer.check_fits(config.text_encoder.vocab_size)
        self.config, self.tokenizer = config, tokenizer
        self._opening, self._closing = (tokenizer[name] for name in SPECIAL_TOKENS)
        self.networks = Networks(config, build_config)

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        return activation_bytes(self.networks.vae, self.config.transformer.dim, work, tokens)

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

    def guides(self, scale: float | None = None) -> bool:
        return not self.config.turbo if scale is None else scale > 0

    def program(self, request: Request) -> ZImageProgram:
        config, reading = self.config, RequestParser(request, CAPABILITIES.family)
        height, width = size = reading.size(16)
        longest, rows, columns = config.transformer.axes_lens
        if height > 16 * rows or width > 16 * columns:
            raise InputError(
                f"The size is {width} x {height}, but this model has places for {16 * columns} x {16 * rows}."
            )
        steps, guidance = (8, 0.0) if config.turbo else (50, 5.0)
        params = DiffusionParams.of(reading, size, steps, guidance, self._shift(height * width // 256))

        prompts: list[list[int] | Tensor] = []
        if (features := reading.embeds(config.transformer.cap_feat_dim, padded_length(longest - 1) - 32)) is None:
            prompts.append(self._ids(reading.prompt or "", "prompt", reading))
        else:
            prompts.append(features)
            reading.unused(["prompt", "messages"], "prompt_embeds takes its place")
        if self.guides(params.guidance):
            prompts.append(self._ids(request.negative_prompt or "", "negative prompt", reading))
        else:
            reading.unused(_FOR_GUIDANCE, "guidance_scale is 0")
        cap, truncation = given(request.cfg_normalization, 0.0), given(request.cfg_truncation, 1.0)
        return ZImageProgram(config, self.networks, params, prompts, cap, truncation)

    def _shift(self, tokens: int) -> float:
        scheduler = self.config.scheduler
        share = (tokens - scheduler.base_image_seq_len) / max(
            scheduler.max_image_seq_len - scheduler.base_image_seq_len, 1
        )
        return scheduler.shift_for(scheduler.base_shift + share * (scheduler.max_shift - scheduler.base_shift))

    def _ids(self, text: str, what: str, reading: RequestParser) -> list[int]:
        """Qwen3's template for one user turn. As in the publisher's code, the cut comes after the wrapping."""
        encode, opening = self.tokenizer.encode_literally, self._opening
        ids = [opening, *encode(f"user\n{text}"), self._closing, *encode("\n"), opening, *encode("assistant\n")]
        if len(ids) > _LONGEST_PROMPT:
            reading.warnings.append(
                f"The {what} is cut: with its template it has {len(ids)} tokens, and Z-Image reads {_LONGEST_PROMPT}."
            )
        return ids[:_LONGEST_PROMPT]
