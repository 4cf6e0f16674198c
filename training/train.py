"""Train the built-in model, on one GPU: python training/train.py FOLDER

The networks are the package's own. Only two kernels are swapped, for forms with fixed shapes, so
that a whole training step is one CUDA graph.
"""

import argparse
import os
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batches import CELLS, IGNORED, VISION_ROWS, Batches, Course, coverage, render, to_latents
from checkpoint import write_text_files, write_weights
from diptych.kernels import Kernels
from diptych.kernels.experts import ExpertWeights, route, swiglu
from diptych.kernels.norm import Norm, rms_norm
from diptych.layers.backend import Backend
from diptych.layers.batch import SpanBatch
from diptych.layers.loading import randomise
from diptych.models import open_family
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.vae import Vae
from diptych.options import Options

COURSES = [Course("edit", 40, 640, True, True), Course("painting", 40, 384, False, True)]
COURSES += [Course("question", 24, 384, True, False), Course("chat", 8, 64, False, False)]
VAE_PICTURES = 2


class FixedShapes(Kernels):
    @staticmethod
    def attend(q: Tensor, kv: Tensor, masks: list[Tensor]) -> Tensor:
        heads = torch.cat([q[:, None], kv.repeat_interleave(q.shape[1] // kv.shape[2], 2)], 1)
        parts = zip(heads.split([mask.shape[0] * mask.shape[2] for mask in masks]), masks, strict=True)
        mixed = [
            F.scaled_dot_product_attention(*x.unflatten(0, (len(m), -1)).permute(2, 0, 3, 1, 4), m) for x, m in parts
        ]
        return torch.cat([rows.transpose(1, 2).flatten(0, 1) for rows in mixed])

    @staticmethod
    def mixture(x: Tensor, weights: ExpertWeights, norm: Norm, residual: Tensor) -> Tensor:
        """Every expert on every token, with a share of zero where it was not chosen."""
        normed, up, down = rms_norm(x, norm), weights.up.values, weights.down.values
        choices, shares = route(normed, weights)
        shares = (shares[..., None] * (choices[..., None] == torch.arange(len(up), device=x.device))).sum(1)
        inner = swiglu(F.linear(normed, up.flatten(0, 1))).unflatten(1, (len(up), -1)) * shares[..., None].to(x.dtype)
        return residual + inner.flatten(1) @ down.mT.flatten(0, 1)


class Student(nn.Module):
    """The networks with their losses, and two probes that are thrown away afterwards.

    The probes ask early layers where each cell is and what lies there. An edit must match cells
    across a distance that varies with the prompt, which is slow to learn from pictures alone.
    """

    def __init__(self, networks: Networks, courses: list[Course]) -> None:
        super().__init__()
        self.networks, self.courses, self.hidden = networks, courses, {}
        table = networks.backbone.wte.weight
        self.where, self.what = (nn.Linear(table.shape[1], n, device=table.device, dtype=table.dtype) for n in (16, 11))
        for layer in (1, 3):
            networks.backbone.layers[layer].register_forward_hook(
                lambda _, __, x, at=layer: self.hidden.update({at: x})
            )
        cells = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
        angles = (cells[..., None] * torch.tensor([0.2, 0.45, 0.9, 1.7])).flatten(1)
        self.waves = torch.cat([angles.cos(), angles.sin()], 1).to(table.device)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        networks, losses = self.networks, self.vae_losses(batch["scenes"][:VAE_PICTURES])
        self.hidden.clear()

        def join(key: str, wanted: str | None = None) -> Tensor:
            return torch.cat([batch[f"{c.name}.{key}"] for c in self.courses if wanted is None or getattr(c, wanted)])

        sources, targets = join("scenes", "reads")[:, 0], join("scenes", "paints")[:, 1]
        pixels, clean = render(sources, 128), to_latents(render(targets, 128))
        given, noise = to_latents(pixels), torch.randn_like(clean)
        given = given + 0.06 * torch.rand_like(given[:, :1, :1, :1]) * torch.randn_like(given)
        even = 0.03 + 0.97 * torch.rand_like(clean[:, :1, :1, :1])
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
            parts, places = (
                [F.embedding(batch[f"{course.name}.ids"], networks.backbone.wte.weight)],
                batch[f"{course.name}.places"],
            )
            if course.reads:
                parts, read = [*parts, read[: course.rows]], read[course.rows :]
            if course.paints:
                parts, painted = [*parts, painted[: course.rows]], painted[course.rows :]
            rows.append(torch.cat(parts, 1).flatten(0, 1))
            masks.append(
                torch.where(places[:, None, None, :, 2] <= places[:, None, :, None, 3], 0, -1e4).to(cells.dtype)
            )
            positions.append(places[..., :2].flatten(0, 1))
        everything = torch.arange(sum(map(len, rows)), device=cells.device)
        last = networks.backbone(
            torch.cat(rows), SpanBatch(torch.cat(positions), masks, everything, everything, None, None)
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
        labels = torch.cat([batch[f"{course.name}.labels"].flatten() for course in self.courses])
        surprise = F.cross_entropy(
            networks.backbone.logits(words).float(), labels, ignore_index=IGNORED, reduction="none"
        )
        for course, part in zip(self.courses, surprise.split([c.rows * c.words for c in self.courses]), strict=True):
            losses[f"{course.name} text"] = part.sum() / (labels != IGNORED).sum()
        velocity = networks.to_velocity(pictures.unflatten(1, (16, 16)), times[len(given) :])
        errors = (sigma * (velocity - (noise - clean)) ** 2).chunk(2)
        losses |= {"edit flow": 10 * errors[0].mean(), "painting flow": 10 * errors[1].mean()}

        early = torch.cat(unpack(self.hidden.pop(1))[1:])
        losses["where"] = (self.where(F.rms_norm(early, early.shape[-1:])) - self.waves).square().mean()
        share, owner = coverage(sources, 16).flatten(2).max(1)
        later = unpack(self.hidden.pop(3))[1]
        guesses = self.what(F.rms_norm(later, later.shape[-1:])).float().mT.split([4, 7], 1)
        truths = [(1 + sources[:, 1:, column].gather(1, owner).long()) * (share > 0.1) for column in (7, 8)]
        losses["what"] = 0.5 * sum(F.cross_entropy(guess, truth) for guess, truth in zip(guesses, truths, strict=True))
        return losses

    def vae_losses(self, scenes: Tensor) -> dict[str, Tensor]:
        pixels, vae = render(scenes, 256), self.networks.vae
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


class Optimiser:
    """Muon for matrices and Adam for the rest, on float32 copies of the weights."""

    def __init__(self, student: Student, pace: Tensor) -> None:
        self.pace, self.stacks, rest = pace, defaultdict(list), []
        self.weights = list(student.parameters())
        self.copies = [weight.detach().float().clone(memory_format=torch.contiguous_format) for weight in self.weights]
        for (name, weight), copy in zip(student.named_parameters(), self.copies, strict=True):
            copy.grad = torch.zeros_like(copy)
            if weight.ndim == 1 or any(part in name for part in ("wte", "lm_head", "router", "position_embedding")):
                rest.append(copy)
            else:
                shape = weight.shape if weight.ndim == 3 else (1, len(weight), weight[0].numel())
                self.stacks[tuple(shape), 0.003 if "vae" in name else 0.01].append(copy)
        self.momenta = {key: pace.new_zeros(len(copies), *key[0]) for key, copies in self.stacks.items()}
        self.adam = torch.optim.Adam(rest, pace.clone(), (0.9, 0.99), fused=True, capturable=pace.is_cuda)

    @torch.no_grad()
    def step(self, gradients: tuple[Tensor, ...]) -> None:
        for copy, gradient in zip(self.copies, gradients, strict=True):
            copy.grad.copy_(gradient)
        self.adam.param_groups[0]["lr"].copy_(0.004 * self.pace)
        self.adam.step()
        for (shape, rate), copies in self.stacks.items():
            gradient = torch.stack([copy.grad.view(shape) for copy in copies])
            x = gradient.lerp(self.momenta[shape, rate].lerp_(gradient, 0.05), 0.95).flatten(0, 1)
            tall = shape[1] > shape[2]
            x = F.normalize(x.mT if tall else x, dim=(1, 2)).to(self.weights[0].dtype)
            for _ in range(5):  # Newton-Schulz, towards the nearest orthogonal matrix
                square = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            x = (x.mT * (shape[1] / shape[2]) ** 0.5 if tall else x).float() * (rate * self.pace)
            torch._foreach_mul_(copies, 1 - 5 * rate**2 * self.pace)
            torch._foreach_sub_(copies, list(x.reshape(len(copies), *copies[0].shape)))
        for weight, copy in zip(self.weights, self.copies, strict=True):
            weight.copy_(copy)


def train(folder: Path, steps: int, seed: int, device: torch.device, courses: list[Course] = COURSES) -> None:
    began, on_gpu = time.perf_counter(), device.type == "cuda"
    torch.manual_seed(seed)
    write_text_files(folder)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = open_family(folder, Options())[1](Backend(dtype, kernels=FixedShapes(), vae_dtype=dtype))
    workers = min(14, os.cpu_count() or 1) * on_gpu
    batches = iter(
        torch.utils.data.DataLoader(
            Batches(model.template, courses, seed), None, num_workers=workers, pin_memory=on_gpu
        )
    )
    networks = model.networks.to(device)
    randomise(model.destinations(), model.random_weight, device)
    start_as_a_resizer(networks.vae)
    if on_gpu:
        nn.utils.convert_conv2d_weight_memory_format(networks, torch.channels_last)
        nn.utils.convert_conv3d_weight_memory_format(networks, torch.channels_last_3d)
        for layer in networks.backbone.layers:
            layer.forward = torch.compile(layer.forward, dynamic=False)
    student, pace = Student(networks, courses), torch.zeros((), device=device)
    optimiser, batch = Optimiser(student, pace), {key: value.to(device) for key, value in next(batches).items()}
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

    def step() -> None:
        losses = student(batch)
        optimiser.step(torch.autograd.grad(sum(losses.values()), optimiser.weights))
        for name, loss in losses.items():
            totals[name] += loss.detach()

    if on_gpu:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()  # compiles; the pace is still zero
            step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
            step()
        step = graph.replay
    for number in range(1, steps + 1):
        for key, value in next(batches).items():
            batch[key].copy_(value, non_blocking=True)
        pace.fill_(min(number / 100, 1, (steps + 1 - number) / (0.6 * steps)))
        step()
        if number % (every := max(steps // 20, 1)) == 0:
            report = ", ".join(f"{name} {total.item() / every:.4f}" for name, total in totals.items())
            print(f"step {number}, {time.perf_counter() - began:.0f} s: {report}", flush=True)
            torch._foreach_zero_(list(totals.values()))
    write_weights(folder, networks, model.config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.steps, arguments.seed, torch.device("cuda"))
