"""All of Krea 2's networks."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import LoRA
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders, unused
from diptych.models.common.qwen3 import Qwen3LanguageModel
from diptych.models.common.wan_vae import WanVAE
from diptych.models.krea2.config import Config
from diptych.models.krea2.dit import Krea2DiT
from diptych.models.krea2.template import PREFIX_TOKENS


class Networks(LoadableModule):
    """The module that owns all weights. Its children have the checkpoint's names, so the DiT is `transformer`."""

    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        ar_build_config = replace(build_config, layout=build_config.ar_layout)
        layers = config.text_encoder_select_layers
        self.text_encoder = Qwen3LanguageModel(config.text_encoder.text_config, ar_build_config, layers)
        self.transformer = Krea2DiT(config.transformer, build_config)
        self.vae = WanVAE(config.vae, build_config)
        self._unused_loaders: dict[str, WeightLoader] = {}
        if build_config.phase == "ar":  # a stage that only rewrites checks the others' tensors, but does not load them
            self._unused_loaders = unused({"transformer": self.transformer, "vae": self.vae})
            del self.transformer, self.vae

    @property
    def denoises(self) -> bool:
        return hasattr(self, "transformer")

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return child_weight_loaders(self) | self._unused_loaders

    def encode_text(self, ids: Sequence[int], lora: LoRA) -> Tensor:
        """Return the DiT's text tokens for a prompt in its template."""
        encoder = self.text_encoder
        features = encoder.encode(ids, lora)[PREFIX_TOKENS:]
        for index, layer in enumerate(encoder.output_layers):
            if layer == encoder.layers.count:  # transformers gives this layer's output after the final norm
                features[:, index] = encoder.norm(features[:, index], lora)
        return self.transformer.embed_text(features, lora)
