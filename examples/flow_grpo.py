"""Teaches the built-in model to paint in warmer colors, with Flow-GRPO. docs/rollouts.md explains it.

python examples/flow_grpo.py
"""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.distributions import Normal

from diptych import Engine, Request
from diptych.engine.api import core_of
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import NO_LORA
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.weights import checkpoint_name

PROMPTS = ("a red circle", "a blue square", "a green triangle")
HELD_OUT = ("a purple circle", "a yellow square")
FIELDS = {"bot_task": "image", "aspect_ratio": "1:1", "num_inference_steps": 4, "guidance_scale": 1}
UPDATES, GROUP, NOISE_LEVEL, STEP = 6, 6, 0.2, 3  # only that step, the last, adds noise and is trained
TRAINED = "to_velocity.conv.bias"  # few weights, so that few samples are enough


def reward(image: Image.Image) -> float:
    """Return by how many 8-bit levels the image's red exceeds its blue."""
    red, _, blue = np.asarray(image).mean((0, 1))
    return float(red - blue)


class Policy:
    """The trainer's copy of the model, in float32 and on plain PyTorch. A real trainer uses diffusers' model here."""

    def __init__(self, engine: Engine) -> None:
        self.model = core_of(engine).model
        self.networks = Networks(self.model.config, BuildConfig()).requires_grad_(False)
        self.networks.load_state_dict(self.model.networks.state_dict())

    def velocity(self, request: Request, latents: Tensor, timestep: Tensor) -> Tensor:
        """Return the velocity of one image's latents, without guidance."""
        networks, template = self.networks, self.model.template
        prompt = self.model.request_parser.parse(request).prompt + template.image_header(template.square)
        tokens = prompt + template.image_tokens(template.square)
        text = networks.backbone.embed(torch.tensor(prompt.ids))
        image = networks.embed_noisy(latents[None], timestep.repeat(3), NO_LORA)
        batch = SpanBatch.pack([Row(tokens.positions(), tokens.spans)], latents.device)
        hidden = networks.backbone(torch.cat([text, image]), batch, NO_LORA)[None, -template.square.tokens :]
        return networks.to_velocity(hidden.unflatten(1, template.square.grid), timestep[None], NO_LORA)[0]

    def log_prob(self, request: Request, states: Tensor, timesteps: Tensor, step: int) -> Tensor:
        """Return the log-probability of a step of one image's trajectory, under Flow-GRPO's SDE."""
        sigmas = [*(timesteps / 1000).tolist(), 0]
        x, sigma, dt = states[step], sigmas[step], sigmas[step + 1] - sigmas[step]
        v = self.velocity(request, x, timesteps[step])
        diffusion = request.noise_level * (sigma / (1 - (sigmas[1] if sigma == 1 else sigma))) ** 0.5
        mean = x + (v + diffusion**2 / (2 * sigma) * (x + (1 - sigma) * v)) * dt
        return Normal(mean, diffusion * (-dt) ** 0.5).log_prob(states[step + 1]).mean()


def train(engine: Engine, updates: int = UPDATES, group: int = GROUP) -> list[float]:
    """Return the reward on the held-out prompts, at the start and after every second update."""
    policy, generator, curve = Policy(engine), torch.Generator().manual_seed(0), []
    weight = policy.networks.get_parameter(TRAINED).requires_grad_()
    optimizer = torch.optim.Adam([weight], lr=0.02)

    def evaluate(version: int) -> None:
        results = engine.generate([Request(prompt=prompt, seed=0, **FIELDS) for prompt in HELD_OUT])
        curve.append(float(np.mean([reward(result.images[0]) for result in results])))
        print(f"after {version} updates: reward {curve[-1]:.1f}", flush=True)

    evaluate(0)
    for update in range(updates):
        # A group starts from the same noise, so its rewards differ only by what the trained step did.
        request = Request(
            prompt=PROMPTS[update % len(PROMPTS)],
            n=group,
            seed=1 + update * group,
            latents=torch.randn(1, 16, 16, 16, generator=generator).repeat(group, 1, 1, 1),
            sampler="sde",
            noise_level=NOISE_LEVEL,
            sde_step_indices=[STEP],
            return_trajectory=True,
            **FIELDS,
        )
        result = engine.generate(request)
        rewards = torch.tensor([reward(image) for image in result.images])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        optimizer.zero_grad()
        for states, old, advantage in zip(
            result.trajectory_latents, result.trajectory_log_probs, advantages, strict=True
        ):
            ratio = (policy.log_prob(request, states, result.trajectory_timesteps, STEP) - old[STEP]).exp()
            (-advantage * ratio / group).backward()  # each rollout is used once, so the ratio needs no clipping
        optimizer.step()
        version = engine.update_weights({checkpoint_name(TRAINED): weight})
        if version % 2 == 0:
            evaluate(version)
    return curve


if __name__ == "__main__":
    with Engine(device="cpu") as engine:
        train(engine)
