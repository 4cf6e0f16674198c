"""Collects the states and the log-probabilities of a request's denoising steps, for `return_trajectory`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.runtime.flow_matching import MOST_NOISE

MAX_TRAJECTORY_BYTES = 2**30


def check_trajectory_size(images: int, steps: int, latent_shape: Sequence[int]) -> None:
    """Refuse a trajectory that is too large to return."""
    size = 4 * images * (steps + 1) * math.prod(latent_shape)
    if size > MAX_TRAJECTORY_BYTES:
        raise InputError(
            f"The trajectory of {images} images and {steps} steps would take {size / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_TRAJECTORY_BYTES // 2**20:,} MiB. Lower n, and send several requests with seeds that are n apart."
        )


class Trajectory:
    """The trajectories of a request's images.

    Each state goes to the host as soon as its step is done, so a rollout holds no more device memory between steps than
    a plain request. The copy adds no wait, since each step already waits for the device to check its latents.
    """

    def __init__(self, images: int, sigmas: Tensor, latent_shape: Sequence[int]) -> None:
        """`sigmas` are the noise levels of the steps, and then 0. `latent_shape` has a batch axis of 1."""
        check_trajectory_size(images, len(sigmas) - 1, latent_shape)  # the model may have chosen the size by itself
        self.latents = torch.empty(images, len(sigmas), *latent_shape[1:], dtype=torch.float32, device="cpu")
        self.log_probs = torch.zeros(images, len(sigmas) - 1, dtype=torch.float32, device="cpu")
        # The shift can round a sigma of 1 to its neighbor, and trainers test for exactly 1.
        self.timesteps = 1000 * sigmas[:-1].where(sigmas[:-1] < MOST_NOISE, 1)

    def record(self, number: int, steps_done: int, latents: Tensor, log_prob: Tensor | None = None) -> None:
        """Take an image's latents, and the log-probability of the step that led to them if it added noise."""
        self.latents[number, steps_done].copy_(latents[0])
        if log_prob is not None:
            self.log_probs[number, steps_done - 1].copy_(log_prob)
