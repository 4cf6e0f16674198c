"""HunyuanImage-3.0 as the engine sees it."""

from collections.abc import Mapping

from torch import nn

from diptych.config.options import DEFAULTS
from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.layers.spatial_shards import strip_bytes
from diptych.layers.weight_loader import WeightLoader
from diptych.models.common.request_parser import or_default
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.hunyuan_image3 import FAMILY, weights
from diptych.models.hunyuan_image3.backbone import Backbone
from diptych.models.hunyuan_image3.config import PIXELS_PER_TOKEN, Config, GenerationConfig
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.program import HunyuanProgram
from diptych.models.hunyuan_image3.request_parser import HunyuanRequestParser
from diptych.models.hunyuan_image3.template import ChatTemplate
from diptych.models.hunyuan_image3.vae import FRAMES
from diptych.request import Request
from diptych.runtime.model import Model
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE, DECODE_IMAGE, DENOISE, ENCODE

_USUAL_REASONING_TOKENS = 400
_SAMPLING_BYTES = 60  # for each logit of a decode pass; plain PyTorch takes twice as many
_LIVE_TENSORS = 16  # a pass's peak memory in tensors of the size of the hidden states, besides the experts' own
_LIVE_PASS_TENSORS = 8  # those that a pipeline's rank holds for all rows: embedded, sent, received, joined and cached
_LIVE_VAE_TENSORS = 8  # peak memory in full-resolution tensors, with convolution workspace and allocator slack


class HunyuanImage3(Model):
    """HunyuanImage-3.0's one backbone is both its AR model and its denoiser."""

    family = FAMILY
    networks: Networks
    ar_model: Backbone
    random_weight = staticmethod(weights.random_weight)

    def __init__(
        self,
        config: Config,
        defaults: GenerationConfig,
        tokenizer: Tokenizer,
        system_prompts: Mapping[str, str],
        build_config: BuildConfig,
    ) -> None:
        tokenizer.check_fits(config.vocab_size)
        self.config, self.defaults = config, defaults
        self.networks = Networks(config, build_config)
        self.ar_model = self.networks.ar_model
        self.system_prompts = system_prompts
        self.template = ChatTemplate(config, tokenizer, defaults)
        self.request_parser = HunyuanRequestParser(config, defaults, self.template, system_prompts)
        self.max_length = self.request_parser.max_length
        self.default_pages_per_seq = 2 * self.max_length  # for two guidance branches
        self.default_steps = defaults.diff_infer_steps
        self.usual_new_tokens = 0 if defaults.bot_task == "image" else _USUAL_REASONING_TOKENS

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        config, build_config = self.config, self.networks.build_config
        if work == DECODE:
            rows = max(build_config.decode_rows, DEFAULTS.decode_rows)  # fewer still need the layers' workspaces
            return _SAMPLING_BYTES * rows * config.vocab_size * (1 if build_config.kernels.tuned else 2)
        image_tokens = max(bucket.tokens for bucket in self.template.buckets)
        if work in (ENCODE, DECODE_IMAGE):
            pixels = FRAMES * image_tokens * PIXELS_PER_TOKEN**2
            largest_tensor = pixels * config.vae.block_out_channels[0] * build_config.vae_dtype.itemsize
            # The CUDA graphs of denoising keep their memory while the VAE runs.
            graph_bytes = self.activation_bytes(DENOISE) if self.networks.graph_runner.enabled else 0
            return strip_bytes(_LIVE_VAE_TENSORS * largest_tensor, build_config) + graph_bytes
        moe = next(module for module in self.networks.modules() if isinstance(module, MoE))
        values_per_token = (moe.top_k + moe.shared) * (moe.width + moe.inner) + _LIVE_TENSORS * moe.width
        branches = 1 if config.cfg_distilled else 2
        step_tokens = branches * (len(self.template.timestep_tokens) + image_tokens)
        workspace = moe.up.method.workspace_bytes(moe.up.shape)
        values = max(tokens, step_tokens) * values_per_token
        if work == DENOISE and build_config.layout.pipeline.size > 1:  # the layers see one row at a time
            values = step_tokens // branches * values_per_token
            values += max(tokens, step_tokens) * _LIVE_PASS_TENSORS * moe.width
        return values * build_config.dtype.itemsize + workspace

    def step_tokens(self, request: Request) -> int:
        branches = 1 if self.config.cfg_distilled else 2
        return branches * (self.request_parser.parse(request).bucket or self.template.square).tokens

    def offload_units(self) -> list[OffloadUnit]:
        return self.networks.offload_units()

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return weights.weight_loaders(self.networks, self.config)

    def weight_views(self) -> list[tuple[nn.Module, nn.Module]]:
        backbone = self.networks.backbone
        return [] if self.ar_model is backbone else [(self.ar_model, backbone)]

    def view_weight_loaders(self) -> list[dict[str, WeightLoader]]:
        return [weights.backbone_weight_loaders(view) for view, _ in self.weight_views()]

    def uses_cfg(self, scale: float | None = None) -> bool:
        return self.request_parser.uses_cfg(or_default(scale, self.defaults.diff_guidance_scale))

    def program(self, request: Request) -> HunyuanProgram:
        return HunyuanProgram(self.networks, self.template, self.request_parser, self.request_parser.parse(request))
