"""The family as the engine sees it; `diptych.runtime.model.Model` describes each member."""

from collections.abc import Mapping

from diptych.layers.backend import Backend
from diptych.layers.loading import Destination
from diptych.models.hunyuan_image3 import weights
from diptych.models.hunyuan_image3.config import Config, Defaults
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.plan import Planner
from diptych.models.hunyuan_image3.program import HunyuanProgram
from diptych.models.hunyuan_image3.template import Template
from diptych.models.hunyuan_image3.vae import FRAMES
from diptych.models.painting import given
from diptych.models.tokenizer import Tokenizer
from diptych.request import Request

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
        pixels = max(bucket.height * bucket.width for bucket in self.template.buckets)
        largest = FRAMES * pixels * config.vae.block_out_channels[0] * backend.vae_dtype.itemsize
        self.activation_bytes = _LIVE_VAE_TENSORS * largest

    def destinations(self) -> dict[str, Destination]:
        return weights.destinations(self.networks, self.config)

    def guides(self, scale: float | None = None) -> bool:
        return self.planner.guides(given(scale, self.defaults.diff_guidance_scale))

    def program(self, request: Request) -> HunyuanProgram:
        return HunyuanProgram(self.networks, self.template, self.planner, self.planner.plan(request))
