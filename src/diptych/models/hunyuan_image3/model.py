"""The family as the engine sees it; `diptych.runtime.model.Model` describes each member."""

from collections.abc import Mapping

from diptych.layers.backend import Backend
from diptych.layers.experts import Experts
from diptych.layers.loading import Destination
from diptych.layers.parts import DECODE, DECODE_IMAGE, DENOISE, ENCODE, Part
from diptych.layers.strips import strip_bytes
from diptych.models.hunyuan_image3 import weights
from diptych.models.hunyuan_image3.config import PIXELS_PER_TOKEN, Config, Defaults
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.plan import Planner
from diptych.models.hunyuan_image3.program import HunyuanProgram
from diptych.models.hunyuan_image3.template import Template
from diptych.models.hunyuan_image3.vae import FRAMES
from diptych.models.painting import given
from diptych.models.tokenizer import Tokenizer
from diptych.request import Request

_SAMPLING_BYTES = 2048  # for each token of the vocabulary, in a full batch
_LIVE_TENSORS = 16  # as wide as the model, beside the experts' own
_LIVE_VAE_TENSORS = 8  # at full resolution, with the convolutions' workspace and the allocator's slack


class HunyuanImage3:
    family = "HunyuanImage-3.0"
    answers = reads_images = shares_weights = True
    random_weight = staticmethod(weights.random_weight)

    def __init__(
        self,
        config: Config,
        defaults: Defaults,
        tokenizer: Tokenizer,
        system_prompts: Mapping[str, str],
        backend: Backend,
    ) -> None:
        tokenizer.check_fits(config.vocab_size)
        self.config, self.defaults = config, defaults
        self.networks = Networks(config, backend)
        self.transformer = self.networks.writer
        self.template = Template(config, tokenizer, defaults)
        self.planner = Planner(config, defaults, self.template, system_prompts)
        self.max_length = self.planner.max_length
        self.usual_pages = 2 * self.max_length

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        config, backend = self.config, self.networks.backend
        if work == DECODE:
            return _SAMPLING_BYTES * config.vocab_size
        cells = max(bucket.tokens for bucket in self.template.buckets)
        if work in (ENCODE, DECODE_IMAGE):
            largest = (
                FRAMES * cells * PIXELS_PER_TOKEN**2 * config.vae.block_out_channels[0] * backend.vae_dtype.itemsize
            )
            graphs = self.networks.replay.enabled * self.activation_bytes(DENOISE)  # they keep their memory
            return strip_bytes(_LIVE_VAE_TENSORS * largest, backend) + graphs
        experts = next(module for module in self.networks.modules() if isinstance(module, Experts))
        values = (experts.top_k + experts.shared) * (experts.width + experts.inner) + _LIVE_TENSORS * experts.width
        return max(tokens, 2 * len(self.template.step) + 2 * cells) * values * backend.dtype.itemsize

    def parts(self) -> list[Part]:
        return self.networks.parts()

    def destinations(self) -> dict[str, Destination]:
        return weights.destinations(self.networks, self.config)

    def view_destinations(self) -> list[dict[str, Destination]]:
        return [weights.of_backbone(self.transformer)] * (self.transformer is not self.networks.backbone)

    def guides(self, scale: float | None = None) -> bool:
        return self.planner.guides(given(scale, self.defaults.diff_guidance_scale))

    def program(self, request: Request) -> HunyuanProgram:
        return HunyuanProgram(self.networks, self.template, self.planner, self.planner.plan(request))
