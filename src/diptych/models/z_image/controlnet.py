"""Z-Image's Fun ControlNet Union: a second stack of blocks, whose hints are added to the outputs of the DiT's.

This is the network that the publisher trains in VideoX-Fun. diffusers computes another one for version 2: it keeps the
noise refiner's hints from the DiT's own tokens.
"""

import re
from bisect import bisect_left
from typing import Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from diptych.errors import CheckpointError
from diptych.layers.block_stack import BlockCache, BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import Linear, LoRA
from diptych.layers.micro_batches import States
from diptych.models.common.config import ConfigFile
from diptych.models.z_image.blocks import BlockInputs, TransformerBlock
from diptych.models.z_image.config import DiTConfig


class ControlNetConfig(ConfigFile):
    """The config of diffusers' `ZImageControlNetModel`. Its width and its heads are those of the DiT."""

    NAME = "The ControlNet's config.json"

    control_layers_places: list[NonNegativeInt]  # the main blocks that get a hint
    control_refiner_layers_places: list[NonNegativeInt] = []  # noqa: RUF012
    control_in_dim: PositiveInt
    n_refiner_layers: NonNegativeInt = 2
    # Which blocks make the hints for the noise refiner: none in version 1, the main ones in 2.0, and its own in 2.1.
    add_control_noise_refiner: Literal["control_layers", "control_noise_refiner"] | None = None
    # The name of its file or folder. Nothing else tells which model it is for, or whether it is distilled.
    name: str = Field("", exclude=True)

    @property
    def default_scale(self) -> float:
        """The `control_scale` of the publisher's examples."""
        if self.add_control_noise_refiner != "control_noise_refiner":
            return 0.75
        return 0.85 if "-tile-" in self.name.lower() else 0.9

    @property
    def is_undistilled(self) -> bool:
        """Whether its images are blurry at Turbo's 8 steps, as those of version 2 are unless it was distilled again."""
        return self.add_control_noise_refiner is not None and not re.search(r"(?<!\d)8.?step", self.name.lower())

    @property
    def is_for_turbo(self) -> bool | None:
        """Whether it was trained for Z-Image-Turbo or for Z-Image, or None if it lacks the publisher's name."""
        found = re.match(r"z-image(-turbo)?-fun-controlnet", self.name.lower())
        return bool(found[1]) if found else None


class HintBlock(TransformerBlock):
    """A block with a projection for its hint. The first of a stack also has one that mixes in the DiT's tokens."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig, prefix: str, first: bool) -> None:
        super().__init__(config, build_config, prefix, modulated=True)
        self.before_proj = Linear(config.dim, config.dim, dtype=build_config.dtype) if first else None
        self.after_proj = Linear(config.dim, config.dim, dtype=build_config.dtype)

    def forward(  # type: ignore[override]
        self, control: Tensor, x: Tensor, inputs: BlockInputs, lora: LoRA, time_emb: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the control tokens for the next block, and the hint."""
        if self.before_proj is not None:
            control = self.before_proj(control, lora) + x
        control = super().forward(control, inputs, lora, time_emb)
        return control, self.after_proj(control, lora)


class ControlNet(nn.Module):
    """The ControlNet, under the checkpoint's names. `scales` is each image's `control_scale`, as `[images, 1]`."""

    def __init__(self, config: ControlNetConfig, dit: DiTConfig, build_config: BuildConfig) -> None:
        super().__init__()
        places = config.control_layers_places
        if places != sorted({0, *places}) or places[-1] >= dit.n_layers or config.control_in_dim < dit.in_channels:
            raise CheckpointError(
                f"The ControlNet steers the blocks {places} from {config.control_in_dim} channels, but this model has "
                f"{dit.n_layers} blocks and {dit.in_channels} channels. Use a ControlNet that was trained for it."
            )
        self.config = config
        self.inpaints = config.control_in_dim == 2 * dit.in_channels + 1  # it also reads a mask and the masked image

        def hint_blocks(name: str, count: int) -> list[TransformerBlock]:
            return [HintBlock(dit, build_config, f"controlnet.{name}.{n}", n == 0) for n in range(count)]

        embedder = Linear(4 * config.control_in_dim, dit.dim, dtype=build_config.dtype)
        self.control_all_x_embedder = nn.ModuleDict({"2-1": embedder})
        # Each of these blocks is on the pipeline rank of the block that it steers.
        layout = build_config.layout
        steered = layout.layer_ranges(dit.n_layers)
        ranges = [range(bisect_left(places, own.start), bisect_left(places, own.stop)) for own in steered]
        self.control_layers = BlockStack(hint_blocks("control_layers", len(places)), layout, ranges)
        refiner = []
        if config.add_control_noise_refiner == "control_noise_refiner":
            refiner = hint_blocks("control_noise_refiner", config.n_refiner_layers)
        elif config.add_control_noise_refiner is None:
            refiner = [
                TransformerBlock(dit, build_config, f"controlnet.control_noise_refiner.{n}", modulated=True)
                for n in range(config.n_refiner_layers)
            ]
        self.control_noise_refiner = BlockStack(refiner, layout, replicated=True)

    def refine(
        self,
        control: Tensor,
        x: Tensor,
        refiner: BlockStack[TransformerBlock],
        scales: Tensor,
        inputs: BlockInputs,
        lora: LoRA,
        time_emb: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the refined control tokens, and the image's tokens `x` after the DiT's `refiner` with its hints."""
        name, arguments = self.config.add_control_noise_refiner, (inputs, lora, time_emb)
        if name is None:
            control = self.control_noise_refiner(control, *arguments, batch=inputs.batch)
            return control, refiner(x, *arguments, batch=inputs.batch)

        # Version 2.0 runs all its main blocks here, and uses only the first hints.
        hint_blocks: BlockStack[TransformerBlock] = getattr(self, name)
        places = sorted(self.config.control_refiner_layers_places)

        def make_hints(numbers: range, states: States, inputs: BlockInputs) -> States:
            control, x, *hints = states
            for number in numbers:
                control, hint = hint_blocks[number](control, x, inputs, lora, time_emb)
                if number < len(hints):
                    hints[number] = hint
            return control, x, *hints

        def add_hints(numbers: range, states: States, inputs: BlockInputs) -> States:
            x, *hints = states
            for number in numbers:
                x = refiner[number](x, inputs, lora, time_emb)
                if number in places:
                    x = x.addcmul(hints[places.index(number)], inputs.by_token(scales))
            return x, *hints

        no_hints = [torch.zeros_like(x)] * len(places)
        control, _, *hints = hint_blocks.run((control, x, *no_hints), inputs, batch=inputs.batch, run_range=make_hints)
        return control, refiner(x, inputs, batch=inputs.batch, run_range=add_hints, carried=tuple(hints))

    def steer(
        self,
        blocks: BlockStack[TransformerBlock],
        control: Tensor,
        x: Tensor,
        scales: Tensor,
        inputs: BlockInputs,
        lora: LoRA,
        time_emb: Tensor,
        cache: BlockCache | None,
    ) -> Tensor:
        """Run `x` through the DiT's main `blocks`. Each hint is computed when due, so a step cache skips it too."""
        places = self.config.control_layers_places

        def run_range(numbers: range, states: States, inputs: BlockInputs) -> States:
            x, control = states
            for number in numbers:
                output = blocks[number](x, inputs, lora, time_emb)
                if number in places:
                    control, hint = self.control_layers[places.index(number)](control, x, inputs, lora, time_emb)
                    output = output.addcmul(hint, inputs.by_token(scales))
                x = output
            return x, control

        return blocks(x, inputs, batch=inputs.batch, cache=cache, run_range=run_range, carried=(control,))
