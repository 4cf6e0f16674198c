"""All of Z-Image's networks."""

from torch import Tensor, nn

from diptych.layers.build_config import BuildConfig
from diptych.models.common.qwen3 import Qwen3Encoder
from diptych.models.common.vae import Autoencoder
from diptych.models.z_image.config import Config
from diptych.models.z_image.controlnet import ControlNet, ControlNetConfig
from diptych.models.z_image.dit import ZImageDiT


class Networks(nn.Module):
    """The module that owns all weights. Its children have the checkpoint's names, so the DiT is `transformer`."""

    def __init__(self, config: Config, build_config: BuildConfig, controlnet: ControlNetConfig | None) -> None:
        super().__init__()
        second_to_last = config.text_encoder.num_hidden_layers - 1
        self.text_encoder = Qwen3Encoder(config.text_encoder, build_config, [second_to_last])
        self.controlnet = ControlNet(controlnet, config.transformer, build_config) if controlnet else None
        self.transformer = ZImageDiT(config.transformer, build_config, self.controlnet)
        self.vae = Autoencoder(config.vae, build_config)

    def denoising_blocks(self) -> list[nn.Module]:
        """Return this rank's blocks of a denoising step, in the order in which it runs them."""
        dit, controlnet = self.transformer, self.controlnet
        if controlnet is None:
            return [*dit.noise_refiner, *dit.layers]
        blocks: list[nn.Module] = [*controlnet.control_noise_refiner, *dit.noise_refiner]
        places = controlnet.config.control_layers_places
        for number in dit.layers.held:
            blocks.append(dit.layers[number])
            if number in places:
                blocks.append(controlnet.control_layers[places.index(number)])
        return blocks

    def scale_latents(self, latents: Tensor) -> Tensor:
        """Shift and scale the VAE's latents for the DiT."""
        config = self.vae.config
        return (latents - (config.shift_factor or 0)) * config.scaling_factor
