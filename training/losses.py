"""The losses that train the package's own networks. Two kernels are replaced by versions with static shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batches import IGNORED, IMAGE_TOKENS, VISION_TOKENS, Task, coverage, render, to_latents
from diptych.kernels import Kernels
from diptych.kernels.attention_backends import AttentionBackend
from diptych.kernels.linear import swiglu
from diptych.kernels.moe import ExpertWeights, route
from diptych.kernels.norm import Norm, normalize
from diptych.layers.batch import SpanBatch
from diptych.layers.lora import NO_LORA
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.vae import Vae


class MaskedAttention(AttentionBackend):
    """Takes a mask for each task in place of the batch's segments."""

    def attend(self, q: Tensor, kv: Tensor, masks: list[Tensor]) -> Tensor:
        """Run masked attention with one call for each task, whose rows all have the same length."""
        sizes = [mask.shape[0] * mask.shape[2] for mask in masks]
        parts = (x.split(sizes) for x in (q, *kv.repeat_interleave(q.shape[1] // kv.shape[2], 2).unbind(1)))
        mixed = [
            F.scaled_dot_product_attention(*(x.unflatten(0, (len(mask), -1)).transpose(1, 2) for x in qkv), mask)
            for *qkv, mask in zip(*parts, masks, strict=True)
        ]
        return torch.cat([rows.transpose(1, 2).flatten(0, 1) for rows in mixed])


class StaticShapeKernels(Kernels):
    """Differentiable kernels whose shapes do not depend on the data, so that a CUDA graph can capture them."""

    def __init__(self) -> None:
        super().__init__(MaskedAttention())

    @staticmethod
    def fused_moe(x: Tensor, weights: ExpertWeights, norm: Norm, residual: Tensor, gather: None) -> Tensor:
        """Run every expert on every token, with a gate of zero where the router did not choose it."""
        normed, up, down = normalize(x, norm), weights.up.values, weights.down.values
        choices, gates = route(normed, weights)
        gates = (gates[..., None] * (choices[..., None] == torch.arange(len(up), device=x.device))).sum(1)
        inner = swiglu(F.linear(normed, up.flatten(0, 1))).unflatten(1, (len(up), -1)) * gates[..., None].to(x.dtype)
        return residual + inner.flatten(1) @ down.mT.flatten(0, 1)


class BackboneLoss(nn.Module):
    """The losses of every network but the VAE, with two linear probes that are discarded after training.

    The probes make inner layers predict each image token's position and content. An edit must match tokens across a
    distance that varies with the prompt, which is slow to learn from the images alone.
    """

    rate = 0.008  # Muon's learning rate

    def __init__(self, networks: Networks, tasks: list[Task]) -> None:
        super().__init__()
        self.networks, self.tasks = networks, tasks
        self.hidden = {}  # the outputs of the probed layers, by layer
        networks.vae.requires_grad_(False)
        embedding = networks.backbone.wte.weight
        like_embedding = {"device": embedding.device, "dtype": embedding.dtype}
        self.position_probe = nn.Linear(embedding.shape[1], 16, **like_embedding)
        self.content_probe = nn.Linear(embedding.shape[1], 4 + 7, **like_embedding)  # kinds and colors, each with none
        for layer in (1, 3, 5):
            networks.backbone.layers[layer].register_forward_hook(
                lambda _, __, x, at=layer: self.hidden.update({at: x})
            )
        grid = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
        angles = (grid[..., None] * torch.tensor([0.2, 0.45, 0.9, 1.7])).flatten(1)
        self.position_targets = torch.cat([angles.cos(), angles.sin()], 1).to(embedding.device)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each loss by its name."""
        self.hidden.clear()
        sources = torch.cat([batch[f"{task.name}.shape_params"] for task in self.tasks if task.has_input_image])[:, 0]
        targets = torch.cat([batch[f"{task.name}.shape_params"] for task in self.tasks if task.has_output_image])[:, 1]
        pixels = render(sources, 128)
        clean = to_latents(render(targets, 128))
        noise = torch.randn_like(clean)
        inputs = to_latents(pixels)
        inputs = inputs + 0.06 * torch.rand_like(inputs[:, :1, :1, :1]) * torch.randn_like(inputs)
        unshifted = (0.03 + 1.2 * torch.rand_like(clean[:, :1, :1, :1])).clamp(max=1)  # a fifth is pure noise
        sigma = 4 * unshifted / (1 + 3 * unshifted)
        timesteps = torch.cat([sigma.new_zeros(len(inputs)), 1000 * sigma.flatten()])

        input_embeds, output_embeds = self._embed_images(pixels, inputs, clean.lerp(noise, sigma), timesteps)
        text_hidden, _, output_hidden = self._unpack(self._run_backbone(batch, input_embeds, output_embeds))
        losses = self._text_losses(batch, text_hidden)
        velocity = self.networks.to_velocity(output_hidden.unflatten(1, (16, 16)), timesteps[len(inputs) :], NO_LORA)
        edit, text_to_image = (sigma * (velocity - (noise - clean)) ** 2).chunk(2)
        losses |= {"edit flow": 10 * edit.mean(), "text_to_image flow": 10 * text_to_image.mean()}
        return losses | self._probe_losses(sources, targets)

    def _embed_images(self, pixels: Tensor, inputs: Tensor, noisy: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the input images, from their latents and pixels, and of the noisy output images."""
        networks = self.networks
        tokens = networks.to_tokens(torch.cat([inputs, noisy]), timesteps, NO_LORA)
        tokens = torch.cat([networks.timestep_emb(timesteps, NO_LORA)[:, None], tokens], 1)
        input_embeds, output_embeds = tokens.split([len(inputs), len(noisy)])
        patches = F.interpolate(pixels, 64, mode="bilinear", antialias=True).unfold(2, 16, 16).unfold(3, 16, 16)
        patches = patches.permute(0, 2, 3, 4, 5, 1).reshape(-1, VISION_TOKENS, 768)
        return torch.cat([input_embeds, networks.vision(patches, (4, 4), NO_LORA)], 1), output_embeds

    def _run_backbone(self, batch: dict[str, Tensor], input_embeds: Tensor, output_embeds: Tensor) -> Tensor:
        """Pack the rows of all tasks into one sequence, and return its last hidden states."""
        backbone = self.networks.backbone
        rows, masks, positions = [], [], []
        for task in self.tasks:
            embeds = [F.embedding(batch[f"{task.name}.ids"], backbone.wte.weight)]
            if task.has_input_image:
                embeds.append(input_embeds[: task.rows])
                input_embeds = input_embeds[task.rows :]
            if task.has_output_image:
                embeds.append(output_embeds[: task.rows])
                output_embeds = output_embeds[task.rows :]
            rows.append(torch.cat(embeds, 1).flatten(0, 1))
            layout = batch[f"{task.name}.layout"]
            visible = layout[:, None, None, :, 2] <= layout[:, None, :, None, 3]
            masks.append(torch.where(visible, 0, -1e4).to(output_embeds.dtype))
            positions.append(layout[..., :2].flatten(0, 1))
        everything = torch.arange(sum(map(len, rows)), device=output_embeds.device)
        packed = SpanBatch(torch.cat(positions), masks, everything, slice(None), None, None)
        return backbone(torch.cat(rows), packed, NO_LORA)

    def _unpack(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split packed hidden states into those of the text, of the input images and of the output images."""
        text, inputs, outputs = [], [], []
        for task, packed in zip(
            self.tasks, hidden.split([task.rows * task.length for task in self.tasks]), strict=True
        ):
            rows = packed.view(task.rows, task.length, -1)
            text.append(rows[:, : task.text_tokens].flatten(0, 1))
            if task.has_input_image:
                start = task.text_tokens + 1  # after the timestep's token
                inputs.append(rows[:, start : start + IMAGE_TOKENS])
            if task.has_output_image:
                outputs.append(rows[:, -IMAGE_TOKENS:])
        return torch.cat(text), torch.cat(inputs), torch.cat(outputs)

    def _text_losses(self, batch: dict[str, Tensor], hidden: Tensor) -> dict[str, Tensor]:
        """Return each task's share of the next-token cross-entropy."""
        labels = torch.cat([batch[f"{task.name}.labels"].flatten() for task in self.tasks])
        logits = self.networks.backbone.logits(hidden, NO_LORA).float()
        token_losses = F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none")
        by_task = token_losses.split([task.rows * task.text_tokens for task in self.tasks])
        supervised = (labels != IGNORED).sum()
        return {f"{task.name} text": loss.sum() / supervised for task, loss in zip(self.tasks, by_task, strict=True)}

    def _probe_losses(self, sources: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Probe layer 1 for positions, layer 3 for the input images' content, and layer 5 for the output images'."""
        early = torch.cat(self._unpack(self.hidden.pop(1))[1:])
        position_error = self.position_probe(F.rms_norm(early, early.shape[-1:])) - self.position_targets
        input_content = self.content_loss(self._unpack(self.hidden.pop(3))[1], sources)
        edit, text_to_image = self.content_loss(self._unpack(self.hidden.pop(5))[2], targets).chunk(2)
        return {
            "position": position_error.square().mean(),
            "input content": input_content.mean(),
            "edit content": edit.mean(),
            "text_to_image content": text_to_image.mean(),
        }

    def content_loss(self, image_tokens: Tensor, shape_params: Tensor) -> Tensor:
        """Return the probe's cross-entropy for the kind and the color of the shape at each image token."""
        covered, owner = coverage(shape_params, 16).flatten(2).max(1)
        logits = self.content_probe(F.rms_norm(image_tokens, image_tokens.shape[-1:])).float().mT.split([4, 7], 1)
        classes = [(1 + shape_params[:, 1:, column].gather(1, owner).long()) * (covered > 0.1) for column in (7, 8)]
        return sum(F.cross_entropy(*pair, reduction="none") for pair in zip(logits, classes, strict=True)) / 2


class VaeLoss(nn.Module):
    """The VAE's losses. Its encoder and its decoder each learn the latent space of `to_latents` on their own."""

    rate = 0.003  # Muon's learning rate

    def __init__(self, vae: Vae) -> None:
        super().__init__()
        self.vae = vae
        init_as_resizer(vae)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        pixels, vae = render(batch["shape_params"], 256), self.vae
        latents = to_latents(pixels)
        mean, log_variance = vae.encode(pixels)
        decoded = vae.decode(latents + 0.08 * torch.rand_like(latents[:, :1, :1, :1]) * torch.randn_like(latents))
        return {
            "encode": F.smooth_l1_loss(mean, latents, beta=0.05) + 0.01 * (log_variance + 10).relu().mean(),
            "decode": F.smooth_l1_loss(decoded, pixels, beta=0.05) + F.mse_loss(decoded, pixels),
        }


@torch.no_grad()
def init_as_resizer(vae: Vae) -> None:
    """Initialize the decoder to plain upscaling, with norms that leave colors alone.

    At 32 channels each group norm sees one channel, and would rescale it by how much of the image the shapes cover. So
    the two early frames, which are never shown, get an offset that dominates the statistics.
    """
    offset, decoder = 4.0, vae.decoder
    for name, parameter in vae.named_parameters():
        parameter.mul_(0.1 if any(part in name for part in ("conv2", "proj_out", "conv_out", "upsample")) else 1)
    vae.encoder.conv_out.bias[16:] = -12
    for number, level in enumerate(decoder.up[:-1]):
        conv = level.upsample.conv
        outputs = torch.arange(len(conv.weight))
        conv.weight[outputs, outputs // (len(outputs) // 32), 1, 1, 1] -= 1  # cancels the skip connection's shuffle
        conv.weight[outputs, outputs % 32, 1, 1, 1] += 1
        if number == 0:
            conv.bias[: len(outputs) // 2] -= 2 * offset
    for norm in [decoder.norm_out, *(level.block[0].norm1 for level in decoder.up[1:])]:
        norm.weight.fill_(offset)
        norm.bias.fill_(-offset)
    decoder.conv_out.bias.fill_(0.9)
