"""`Workload`: the request that a layout is chosen for."""

from typing import NamedTuple

from diptych.config.options import Phase
from diptych.errors import InputError
from diptych.models.common.diffusion import DiffusionProgram
from diptych.request import Request
from diptych.runtime.model import Model

USUAL_REQUEST = Request(prompt="an image")


class Workload(NamedTuple):
    """One request's work. The defaults stand in for a model that needs more than a prompt to say."""

    steps: int = 50
    branches: int = 1  # two with guidance
    branch_tokens: int = 4096
    new_tokens: int = 0  # that the AR phase decodes


def workload_of(model: Model, request: Request = USUAL_REQUEST, phase: Phase | None = None) -> Workload:
    """Return the work of a request, or of one `phase` of it."""
    work = Workload(
        steps=request.num_inference_steps or model.default_steps or Workload().steps,
        branches=2 if model.uses_cfg(request.guidance_scale) else 1,
        new_tokens=model.usual_new_tokens,
    )
    try:
        program = model.program(request)
        if isinstance(program, DiffusionProgram):
            work = Workload(program.params.steps, program.num_branches, program.branch_tokens, work.new_tokens)
        else:  # `step_tokens` counts both branches, unless the model has only one at any scale
            work = work._replace(branch_tokens=model.step_tokens(request) // (2 if model.uses_cfg(2) else 1))
    except InputError:
        pass  # a request like this one is refused when it is made
    if phase == "ar":
        return work._replace(steps=0, new_tokens=work.new_tokens or 1)
    return work._replace(new_tokens=0) if phase == "denoise" else work
