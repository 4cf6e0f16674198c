"""All of Z-Image's networks."""

from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig
from diptych.models.common.vae import Autoencoder
from diptych.models.z_image.config import Config
from diptych.models.z_image.dit import ZImageDiT
from diptych.models.z_image.text_encoder import TextEncoder


class Networks(nn.Module):
    """The module that owns all weights. Its children have the checkpoint's names, so the DiT is `transformer`."""

    def __init__(self, config: Config, build_config: BuildConfig) -> None:
        super().__init__()
        self.text_encoder = TextEncoder(config.text_encoder, build_config)
        self.transformer = ZImageDiT(config.transformer, build_config)
        self.vae = Autoencoder(config.vae, build_config, with_encoder=False)

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Undo the latents' scaling and shift, and decode them with the VAE."""
        config = self.vae.config
        return self.vae.decode(latents / config.scaling_factor + (config.shift_factor or 0))
