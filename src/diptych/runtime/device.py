"""Tells a failure that has killed the CUDA context from one that only ends a request."""

import torch

from diptych.errors import DeviceLostError
from diptych.parallel import waiting


def require_live_context(device: torch.device) -> None:
    """Raise `DeviceLostError` if the GPU can run nothing more in this process.

    Such errors are sticky: after a device-side assert or an illegal address, every later call of CUDA repeats it.
    """
    try:
        with waiting.FOR_DEVICE:
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceLostError(
            f"The CUDA context of {device} is dead ({cause}), and only a new process can use the GPU again. "
            "If this happens again, run `diptych doctor`, and set CUDA_LAUNCH_BLOCKING=1 to find the kernel."
        ) from error
