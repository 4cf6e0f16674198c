"""The optimizer. It never waits for the device, so that it can be part of a CUDA graph."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MuonAdam:
    """Muon for matrices and Adam for the other weights, on float32 master copies.

    `lr_scale` is a tensor on the device, so that a captured graph follows the learning-rate schedule.
    """

    def __init__(self, objective: nn.Module, lr_scale: Tensor) -> None:
        self.lr_scale, self.rate = lr_scale, objective.rate
        self.stacks = defaultdict(list)  # Muon's matrices by shape, so that each shape is one batched update
        rest = []
        named = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
        self.weights = list(named.values())
        self.copies = [weight.detach().float().clone(memory_format=torch.contiguous_format) for weight in self.weights]
        for (name, weight), copy in zip(named.items(), self.copies, strict=True):
            copy.grad = torch.zeros_like(copy)
            if weight.ndim == 1 or any(part in name for part in ("wte", "lm_head", "router", "position_embedding")):
                rest.append(copy)
            else:
                shape = weight.shape if weight.ndim == 3 else (1, len(weight), weight[0].numel())
                self.stacks[tuple(shape)].append(copy)
        self.momenta = {shape: lr_scale.new_zeros(len(copies), *shape) for shape, copies in self.stacks.items()}
        self.adam = torch.optim.Adam(rest, lr_scale.clone(), (0.9, 0.99), fused=True, capturable=lr_scale.is_cuda)

    @torch.no_grad()
    def step(self, gradients: tuple[Tensor, ...]) -> None:
        for copy, gradient in zip(self.copies, gradients, strict=True):
            copy.grad.copy_(gradient)
        self.adam.param_groups[0]["lr"].copy_(0.004 * self.lr_scale)
        self.adam.step()
        for shape, copies in self.stacks.items():
            gradient = torch.stack([copy.grad.view(shape) for copy in copies])
            x = gradient.lerp(self.momenta[shape].lerp_(gradient, 0.05), 0.95).flatten(0, 1)
            tall = shape[1] > shape[2]
            x = F.normalize(x.mT if tall else x, dim=(1, 2)).to(self.weights[0].dtype)
            for _ in range(5):  # Newton-Schulz, toward the nearest orthogonal matrix
                square = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            x = (x.mT * (shape[1] / shape[2]) ** 0.5 if tall else x).float() * (self.rate * self.lr_scale)
            decay = 1 - 5 * self.rate**2 * self.lr_scale
            for copy, update in zip(copies, x.reshape(len(copies), *copies[0].shape), strict=True):
                copy.mul_(decay).sub_(update)
        for weight, copy in zip(self.weights, self.copies, strict=True):
            weight.copy_(copy)
