"""Z-Image's single-stream diffusion transformer (DiT).

Refiner blocks first process the image's tokens and the caption's separately. The main blocks then see each guidance
branch as one sequence with full attention: the image's tokens, and then the caption's.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.kv.pool import Integers
from diptych.layers.batch import Row, shard_rows
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import sinusoids
from diptych.layers.lora import Linear, LoRA, Sequential
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import Grid, axial_rope, grid_positions
from diptych.models.z_image.blocks import TIME_DIM, BlockInputs, TransformerBlock
from diptych.models.z_image.config import DiTConfig
from diptych.models.z_image.controlnet import ControlNet
from diptych.parallel import Layout
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.step_cache import StepCache

PAD_MULTIPLE = 32  # captions and images are padded to a multiple of it, with learned tokens that are not masked


def padded_length(tokens: int) -> int:
    return tokens + -tokens % PAD_MULTIPLE


def _pad(x: Tensor, token: Tensor) -> Tensor:
    return torch.cat([x, token.expand(padded_length(len(x)) - len(x), -1)])


def _patchify(latents: Tensor) -> Tensor:
    """Turn `[1, C, H, W]` into a row for each patch of 2 x 2 latents."""
    rows, columns = (size // 2 for size in latents.shape[2:])
    return latents.reshape(-1, rows, 2, columns, 2).permute(1, 3, 2, 4, 0).reshape(rows * columns, -1)


def _unpatchify(patches: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `_patchify` for a sequence that starts with an image's patches."""
    rows, columns = shape[2] // 2, shape[3] // 2
    return patches[: rows * columns].view(rows, columns, 2, 2, -1).permute(4, 0, 2, 1, 3).reshape(*shape)


class GuidanceBranch(NamedTuple):
    """What one branch of classifier-free guidance is conditioned on."""

    caption: Tensor  # from `embed_caption`
    grid: Grid
    control: Tensor | None = None  # what the ControlNet reads, `[1, control_in_dim, rows, columns]`


class DenoiseInputs(NamedTuple):
    """Everything that a pass takes besides the latents and the scalars. Its rows are this rank's guidance branches."""

    total_branches: Sequence[int]  # of each image, on all ranks
    row_images: Sequence[int]  # the image of each row
    captions: Sequence[Tensor]  # of each row
    controls: Sequence[Tensor]  # of each row; empty without the ControlNet
    image: BlockInputs  # for the noise refiner
    joint: BlockInputs  # for the main blocks


class FinalLayer(nn.Module):
    """Projects hidden states to patches of latents, after a layer norm that the timestep scales."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = Linear(width, outputs)
        self.adaLN_modulation = Sequential(nn.SiLU(), Linear(min(width, TIME_DIM), width))

    def forward(self, x: Tensor, inputs: BlockInputs, lora: LoRA, time_emb: Tensor) -> Tensor:
        scale = inputs.by_token(1 + self.adaLN_modulation(time_emb, lora))
        return self.linear(F.layer_norm(x, x.shape[-1:], eps=1e-6) * scale, lora)


class ZImageDiT(nn.Module):
    """Implements `runtime.work.Denoiser`. Its modules have the checkpoint's names."""

    def __init__(self, config: DiTConfig, build_config: BuildConfig, controlnet: ControlNet | None = None) -> None:
        super().__init__()
        self._controlnets = [controlnet] if controlnet else []  # in a list, so that it is not a submodule
        self.config, self.build_config, self.layout = config, build_config, build_config.layout
        self.width = width = config.dim
        dtype = build_config.dtype
        patch_dim = 4 * config.in_channels  # 2 x 2 latents; the key "2-1" names that patch size, and one frame
        time_mlp = Sequential(Linear(TIME_DIM, 1024), nn.SiLU(), Linear(1024, min(width, TIME_DIM)))
        self.t_embedder = nn.ModuleDict({"mlp": time_mlp}).to(dtype)
        self.all_x_embedder = nn.ModuleDict({"2-1": Linear(patch_dim, width, dtype=dtype)})
        self.cap_embedder = Sequential(
            RMSNorm(config.cap_feat_dim, config.norm_eps, build_config),
            Linear(config.cap_feat_dim, width, dtype=dtype),
        )
        self.x_pad_token, self.cap_pad_token = (nn.Parameter(torch.empty(1, width, dtype=dtype)) for _ in range(2))

        def stack(name: str, count: int, modulated: bool, replicated: bool = False) -> BlockStack[TransformerBlock]:
            blocks = [
                TransformerBlock(config, build_config, f"transformer.{name}.{n}", modulated) for n in range(count)
            ]
            return BlockStack(blocks, self.layout, replicated=replicated)

        self.noise_refiner = stack("noise_refiner", config.n_refiner_layers, modulated=True, replicated=True)
        self.context_refiner = stack("context_refiner", config.n_refiner_layers, modulated=False, replicated=True)
        self.layers = stack("layers", config.n_layers, modulated=True)
        self.all_final_layer = nn.ModuleDict({"2-1": FinalLayer(width, patch_dim)}).to(dtype)
        self.graph_runner = CudaGraphRunner(build_config)

    @property
    def device(self) -> torch.device:
        return self.x_pad_token.device

    def embed_caption(self, features: Tensor, lora: LoRA) -> Tensor:
        """Project, pad and refine the text encoder's `[tokens, width]`. No timestep enters, so it is done once."""
        x = _pad(self.cap_embedder(features.to(self.cap_pad_token), lora), self.cap_pad_token)
        inputs = self._block_inputs([self._caption_positions(len(x))], [0], Layout())  # its tokens are not split
        return self.context_refiner(x, inputs, lora, batch=inputs.batch)

    def denoise_inputs(self, images: Sequence[Sequence[GuidanceBranch]], lora: LoRA) -> DenoiseInputs:
        """Lay out the rows of this rank's guidance branches, with their tokens' positions.

        On RoPE's first axis an image comes right after its caption, so its positions differ between branches.
        """
        rows = [(number, row) for number, own in enumerate(images) for row in self.layout.cfg.shard_items(own)]
        image_positions, joint_positions = [], []
        for _, (caption, grid, _) in rows:
            rows_and_columns = grid_positions(*grid)
            positions = np.zeros((padded_length(len(rows_and_columns)), 3), np.int64)
            positions[: len(rows_and_columns)] = np.insert(rows_and_columns, 0, len(caption) + 1, axis=1)
            image_positions.append(positions)
            joint_positions.append(np.concatenate([positions, self._caption_positions(len(caption))]))
        row_images = [number for number, _ in rows]
        return DenoiseInputs(
            total_branches=[len(branches) for branches in images],
            row_images=row_images,
            captions=[row.caption for _, row in rows],
            controls=[row.control for _, row in rows if row.control is not None],
            image=self._block_inputs(image_positions, row_images, self.layout),
            joint=self._block_inputs(joint_positions, row_images, self.layout),
        )

    def predict(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return each image's velocities. Its scalars are its progress and its `control_scale`.

        Z-Image's time runs the other way: the progress is 1 - sigma, and the network's output is minus the velocity.
        """
        run = functools.partial(self._predict_local, cache=cache)
        tokens = inputs.joint.batch.seq_shard.local_tokens
        local = self.graph_runner(run, latents, scalars, inputs, lora=lora, tokens=tokens)
        return [self.layout.cfg.gather_items(-x, count) for x, count in zip(local, inputs.total_branches, strict=True)]

    def _predict_local(
        self, latents: Sequence[Tensor], scalars: Tensor, inputs: DenoiseInputs, cache: StepCache | None, lora: LoRA
    ) -> list[Tensor]:
        """Return the network's output for this rank's branches of each image."""
        dtype, joint_shard = self.x_pad_token.dtype, inputs.joint.batch.seq_shard
        time_emb = self.t_embedder["mlp"](sinusoids(scalars[:, 0] * self.config.t_scale, TIME_DIM).to(dtype), lora)
        images = [self._embed(self.all_x_embedder["2-1"], x, lora) for x in latents]
        row_tokens = [images[number] for number in inputs.row_images]

        def with_captions(x: Tensor) -> Tensor:
            rows = inputs.image.batch.seq_shard.all_gather(x).split([len(tokens) for tokens in row_tokens])
            return joint_shard.split(
                torch.cat([part for row in zip(rows, inputs.captions, strict=True) for part in row])
            )

        # Refine the images alone, then append each row's caption, and run the main blocks.
        x = inputs.image.batch.seq_shard.split(torch.cat(row_tokens))
        if inputs.controls:
            (controlnet,), scales = self._controlnets, scalars[:, 1:].to(dtype)
            embedder = controlnet.control_all_x_embedder["2-1"]
            control = torch.cat([self._embed(embedder, values, lora) for values in inputs.controls])
            control = inputs.image.batch.seq_shard.split(control)
            control, x = controlnet.refine(control, x, self.noise_refiner, scales, inputs.image, lora, time_emb)
            x, control = with_captions(x), with_captions(control)
            x = controlnet.steer(self.layers, control, x, scales, inputs.joint, lora, time_emb, cache)
        else:
            x = with_captions(self.noise_refiner(x, inputs.image, lora, time_emb, batch=inputs.image.batch))
            x = self.layers(x, inputs.joint, lora, time_emb, batch=inputs.joint.batch, cache=cache)

        output = joint_shard.all_gather(self.all_final_layer["2-1"](x, inputs.joint, lora, time_emb))
        rows = output.split([len(image) + len(text) for image, text in zip(row_tokens, inputs.captions, strict=True)])
        by_image: list[list[Tensor]] = [[] for _ in latents]
        for number, row in zip(inputs.row_images, rows, strict=True):
            by_image[number].append(_unpatchify(row, latents[number].shape))
        return [torch.cat(branches) for branches in by_image]

    def _embed(self, embedder: nn.Module, latents: Tensor, lora: LoRA) -> Tensor:
        return _pad(embedder(_patchify(latents).to(self.x_pad_token.dtype), lora), self.x_pad_token)

    def _caption_positions(self, tokens: int) -> Integers:
        """Return `[tokens, 3]`. A caption counts from 1 along the first axis."""
        return np.arange(1, tokens + 1)[:, None] * np.array([1, 0, 0])

    def _block_inputs(self, rows: Sequence[Integers], row_images: Sequence[int], layout: Layout) -> BlockInputs:
        """Batch rows, given by their positions, with full attention in each."""
        batch = shard_rows([Row(positions, [(0, len(positions))]) for positions in rows], layout, self.device)
        angles = axial_rope(batch.positions, [size // 2 for size in self.config.axes_dims], self.config.rope_theta)
        if not any(row_images):
            return BlockInputs(angles, batch)
        token_images = torch.from_numpy(np.repeat(row_images, [len(positions) for positions in rows]))
        return BlockInputs(angles, batch, batch.seq_shard.split(token_images.to(self.device)))
