"""The package's own networks with their losses. Two kernels are swapped, for forms with fixed shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batches import CELLS, IGNORED, VISION_ROWS, Course, coverage, render, to_latents
from diptych.kernels import Kernels
from diptych.kernels.linear import swiglu
from diptych.kernels.moe import ExpertWeights, route
from diptych.kernels.norm import Norm, normalize
from diptych.layers.batch import SpanBatch
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.vae import Vae


class FixedShapes(Kernels):
    @staticmethod
    def attend(q: Tensor, kv: Tensor, masks: list[Tensor], fp8: bool) -> Tensor:
        sizes = [mask.shape[0] * mask.shape[2] for mask in masks]
        parts = (x.split(sizes) for x in (q, *kv.repeat_interleave(q.shape[1] // kv.shape[2], 2).unbind(1)))
        mixed = [
            F.scaled_dot_product_attention(*(x.unflatten(0, (len(mask), -1)).transpose(1, 2) for x in qkv), mask)
            for *qkv, mask in zip(*parts, masks, strict=True)
        ]
        return torch.cat([rows.transpose(1, 2).flatten(0, 1) for rows in mixed])

    @staticmethod
    def fused_moe(x: Tensor, weights: ExpertWeights, norm: Norm, residual: Tensor) -> Tensor:
        """Every expert on every token, with a share of zero where it was not chosen."""
        normed, up, down = normalize(x, norm), weights.up.values, weights.down.values
        choices, shares = route(normed, weights)
        shares = (shares[..., None] * (choices[..., None] == torch.arange(len(up), device=x.device))).sum(1)
        inner = swiglu(F.linear(normed, up.flatten(0, 1))).unflatten(1, (len(up), -1)) * shares[..., None].to(x.dtype)
        return residual + inner.flatten(1) @ down.mT.flatten(0, 1)


class BackboneStudent(nn.Module):
    """Every network but the VAE, with its losses, and two probes that are thrown away afterwards.

    The probes ask inner layers where each cell is and what lies there. An edit must match cells
    across a distance that varies with the prompt, which is slow to learn from pictures alone.
    """

    rate = 0.008

    def __init__(self, networks: Networks, courses: list[Course]) -> None:
        super().__init__()
        self.networks, self.courses, self.hidden = networks, courses, {}
        networks.vae.requires_grad_(False)
        table = networks.backbone.wte.weight
        self.where, self.what = (nn.Linear(table.shape[1], n, device=table.device, dtype=table.dtype) for n in (16, 11))
        for layer in (1, 3, 5):
            networks.backbone.layers[layer].register_forward_hook(
                lambda _, __, x, at=layer: self.hidden.update({at: x})
            )
        cells = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
        angles = (cells[..., None] * torch.tensor([0.2, 0.45, 0.9, 1.7])).flatten(1)
        self.waves = torch.cat([angles.cos(), angles.sin()], 1).to(table.device)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        networks, losses = self.networks, {}
        self.hidden.clear()

        def join(key: str, wanted: str | None = None) -> Tensor:
            return torch.cat([batch[f"{c.name}.{key}"] for c in self.courses if wanted is None or getattr(c, wanted)])

        sources, targets = join("scenes", "reads")[:, 0], join("scenes", "paints")[:, 1]
        pixels, clean = render(sources, 128), to_latents(render(targets, 128))
        given, noise = to_latents(pixels), torch.randn_like(clean)
        given = given + 0.06 * torch.rand_like(given[:, :1, :1, :1]) * torch.randn_like(given)
        even = (0.03 + 1.2 * torch.rand_like(clean[:, :1, :1, :1])).clamp(max=1)  # a fifth is pure noise
        sigma = 4 * even / (1 + 3 * even)
        times = torch.cat([sigma.new_zeros(len(given)), 1000 * sigma.flatten()])
        cells = networks.to_tokens(torch.cat([given, clean.lerp(noise, sigma)]), times)
        read, painted = torch.cat([networks.timestep_emb(times)[:, None], cells], 1).split([len(given), len(clean)])
        patches = F.interpolate(pixels, 64, mode="bilinear", antialias=True).unfold(2, 16, 16).unfold(3, 16, 16)
        read = torch.cat(
            [read, networks.vision(patches.permute(0, 2, 3, 4, 5, 1).reshape(-1, VISION_ROWS, 768), (4, 4))], 1
        )

        rows, masks, positions = [], [], []
        for course in self.courses:
            parts, slot_mapping = (
                [F.embedding(batch[f"{course.name}.ids"], networks.backbone.wte.weight)],
                batch[f"{course.name}.places"],
            )
            if course.reads:
                parts, read = [*parts, read[: course.rows]], read[course.rows :]
            if course.paints:
                parts, painted = [*parts, painted[: course.rows]], painted[course.rows :]
            rows.append(torch.cat(parts, 1).flatten(0, 1))
            masks.append(
                torch.where(slot_mapping[:, None, None, :, 2] <= slot_mapping[:, None, :, None, 3], 0, -1e4).to(
                    cells.dtype
                )
            )
            positions.append(slot_mapping[..., :2].flatten(0, 1))
        everything = torch.arange(sum(map(len, rows)), device=cells.device)
        last = networks.backbone(
            torch.cat(rows), SpanBatch(torch.cat(positions), masks, everything, slice(None), None, None)
        )

        def unpack(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The words, the input images' cells, and the pictures' cells."""
            each = [
                (c, part.view(c.rows, c.length, -1))
                for c, part in zip(self.courses, x.split([len(r) for r in rows]), strict=True)
            ]
            return (
                torch.cat([part[:, : c.words].flatten(0, 1) for c, part in each]),
                torch.cat([part[:, c.words + 1 : c.words + 1 + CELLS] for c, part in each if c.reads]),
                torch.cat([part[:, -CELLS:] for c, part in each if c.paints]),
            )

        words, _, pictures = unpack(last)
        token_keys = torch.cat([batch[f"{course.name}.labels"].flatten() for course in self.courses])
        surprise = F.cross_entropy(
            networks.backbone.logits(words).float(), token_keys, ignore_index=IGNORED, reduction="none"
        )
        for course, part in zip(self.courses, surprise.split([c.rows * c.words for c in self.courses]), strict=True):
            losses[f"{course.name} text"] = part.sum() / (token_keys != IGNORED).sum()
        velocity = networks.to_velocity(pictures.unflatten(1, (16, 16)), times[len(given) :])
        errors = (sigma * (velocity - (noise - clean)) ** 2).chunk(2)
        losses |= {"edit flow": 10 * errors[0].mean(), "painting flow": 10 * errors[1].mean()}

        early = torch.cat(unpack(self.hidden.pop(1))[1:])
        losses["where"] = (self.where(F.rms_norm(early, early.shape[-1:])) - self.waves).square().mean()
        losses["seen"] = self.what_loss(unpack(self.hidden.pop(3))[1], sources).mean()
        meant = self.what_loss(unpack(self.hidden.pop(5))[2], targets).chunk(2)
        losses |= {"edit meant": meant[0].mean(), "painting meant": meant[1].mean()}
        return losses

    def what_loss(self, cells: Tensor, scenes: Tensor) -> Tensor:
        """For each cell, the surprise at the kind and colour of what lies there."""
        share, owner = coverage(scenes, 16).flatten(2).max(1)
        guesses = self.what(F.rms_norm(cells, cells.shape[-1:])).float().mT.split([4, 7], 1)
        truths = [(1 + scenes[:, 1:, column].gather(1, owner).long()) * (share > 0.1) for column in (7, 8)]
        return sum(F.cross_entropy(*pair, reduction="none") for pair in zip(guesses, truths, strict=True)) / 2


class VaeStudent(nn.Module):
    """Each half of the VAE learns the latent space of `to_latents` by itself."""

    rate = 0.003

    def __init__(self, vae: Vae) -> None:
        super().__init__()
        self.vae = vae
        start_as_a_resizer(vae)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        pixels, vae = render(batch["scenes"], 256), self.vae
        latents = to_latents(pixels)
        mean, log_variance = vae.encode(pixels)
        decoded = vae.decode(latents + 0.08 * torch.rand_like(latents[:, :1, :1, :1]) * torch.randn_like(latents))
        return {
            "encode": F.smooth_l1_loss(mean, latents, beta=0.05) + 0.01 * (log_variance + 10).relu().mean(),
            "decode": F.smooth_l1_loss(decoded, pixels, beta=0.05) + F.mse_loss(decoded, pixels),
        }


@torch.no_grad()
def start_as_a_resizer(vae: Vae) -> None:
    """Start the decoder as plain upscaling, with norms that leave colours alone.

    At 32 channels each group norm sees one channel, and would rescale it by how much ink the picture
    has. So the two early frames, which are never shown, get an offset that dominates the statistics.
    """
    offset, decoder = 4.0, vae.decoder
    for name, parameter in vae.named_parameters():
        parameter.mul_(0.1 if any(part in name for part in ("conv2", "proj_out", "conv_out", "upsample")) else 1)
    vae.encoder.conv_out.bias[16:] = -12
    for number, level in enumerate(decoder.up[:-1]):
        conv = level.upsample.conv
        outputs = torch.arange(len(conv.weight))
        conv.weight[outputs, outputs // (len(outputs) // 32), 1, 1, 1] -= 1  # cancels the shortcut's shuffle
        conv.weight[outputs, outputs % 32, 1, 1, 1] += 1
        if number == 0:
            conv.bias[: len(outputs) // 2] -= 2 * offset
    for norm in [decoder.norm_out, *(level.block[0].norm1 for level in decoder.up[1:])]:
        norm.weight.fill_(offset)
        norm.bias.fill_(-offset)
    decoder.conv_out.bias.fill_(0.9)
