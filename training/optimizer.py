"""The update rule, with no wait for the device, so that it can be part of a CUDA graph."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Optimiser:
    """Muon for matrices and Adam for the rest, on float32 copies of the weights."""

    def __init__(self, student: nn.Module, pace: Tensor) -> None:
        self.pace, self.rate, self.stacks, rest = pace, student.rate, defaultdict(list), []
        named = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        self.weights = list(named.values())
        self.copies = [weight.detach().float().clone(memory_format=torch.contiguous_format) for weight in self.weights]
        for (name, weight), copy in zip(named.items(), self.copies, strict=True):
            copy.grad = torch.zeros_like(copy)
            if weight.ndim == 1 or any(part in name for part in ("wte", "lm_head", "router", "position_embedding")):
                rest.append(copy)
            else:
                shape = weight.shape if weight.ndim == 3 else (1, len(weight), weight[0].numel())
                self.stacks[tuple(shape)].append(copy)
        self.momenta = {shape: pace.new_zeros(len(copies), *shape) for shape, copies in self.stacks.items()}
        self.adam = torch.optim.Adam(rest, pace.clone(), (0.9, 0.99), fused=True, capturable=pace.is_cuda)

    @torch.no_grad()
    def step(self, gradients: tuple[Tensor, ...]) -> None:
        for copy, gradient in zip(self.copies, gradients, strict=True):
            copy.grad.copy_(gradient)
        self.adam.param_groups[0]["lr"].copy_(0.004 * self.pace)
        self.adam.step()
        for shape, copies in self.stacks.items():
            gradient = torch.stack([copy.grad.view(shape) for copy in copies])
            x = gradient.lerp(self.momenta[shape].lerp_(gradient, 0.05), 0.95).flatten(0, 1)
            tall = shape[1] > shape[2]
            x = F.normalize(x.mT if tall else x, dim=(1, 2)).to(self.weights[0].dtype)
            for _ in range(5):  # Newton-Schulz, towards the nearest orthogonal matrix
                square = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            x = (x.mT * (shape[1] / shape[2]) ** 0.5 if tall else x).float() * (self.rate * self.pace)
            torch._foreach_mul_(copies, 1 - 5 * self.rate**2 * self.pace)
            torch._foreach_sub_(copies, list(x.reshape(len(copies), *copies[0].shape)))
        for weight, copy in zip(self.weights, self.copies, strict=True):
            weight.copy_(copy)
