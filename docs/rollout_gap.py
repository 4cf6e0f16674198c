"""Measures how far a trajectory's log-probabilities are from those that a trainer recomputes in float32.

python docs/rollout_gap.py    # the built-in model, on the GPU if there is one
"""

import runpy
from pathlib import Path

import torch

from diptych import Engine, Request

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flow_grpo.py"))
PRECISIONS = {"float32": ("float32", "none"), "bfloat16": ("bfloat16", "none"), "int8": ("bfloat16", "int8")}
FIELDS = {"sampler": "sde", "noise_level": 0.7, "return_trajectory": True, "num_inference_steps": 10}

if __name__ == "__main__":
    with Engine(device="cpu") as plain:
        policy = EXAMPLE["Policy"](plain)
        for name, (dtype, quantization) in PRECISIONS.items():
            gaps = []
            with Engine(dtype=dtype, quantization=quantization) as engine:
                for seed, prompt in enumerate(EXAMPLE["PROMPTS"]):
                    request = Request(prompt=prompt, seed=seed, **EXAMPLE["FIELDS"] | FIELDS)
                    result = engine.generate(request)
                    states, timesteps = result.trajectory_latents[0], result.trajectory_timesteps
                    for step, returned in enumerate(result.trajectory_log_probs[0]):
                        gaps.append(policy.log_prob(request, states, timesteps, step) - returned)
            sizes = torch.stack(gaps).abs()
            print(
                f"{name}: mean {sizes.mean():.2g}, largest {sizes.max():.2g} nats, over {len(gaps)} steps", flush=True
            )
