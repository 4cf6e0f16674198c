"""vLLM-Omni's output classes, which present a `Result` as its scripts read it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from PIL import Image

from diptych.result import Result


@dataclass
class CompletionOutput:
    """Decoded text, or a delta of it."""

    text: str
    token_ids: list[int] = field(default_factory=list, repr=False)
    index: int = 0


@dataclass(kw_only=True)
class OmniRequestOutput:
    """The output of one stage for one prompt."""

    request_id: str
    stage_id: int
    final_output_type: Literal["text", "image"]
    prompt: str | None
    outputs: list[CompletionOutput] = field(default_factory=list)
    images: list[Image.Image] = field(default_factory=list)
    custom_output: dict[str, Any] = field(default_factory=dict)
    result: Result | None = field(default=None, repr=False)
    """Diptych's own result, with the seed, the settings and the warnings. It is None in a delta of streamed text."""

    error: None = None  # always None, because a failure is raised
    peak_memory_mb: float = 0.0  # not measured

    @property
    def finished(self) -> bool:
        return self.result is not None

    @property
    def request_output(self) -> Self:
        return self

    @property
    def latents(self) -> Any:
        return self.result.latents if self.result and self.images else None

    @property
    def metrics(self) -> dict[str, float]:
        return self.result.timings if self.result else {}

    @property
    def stage_durations(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if name.endswith("_seconds")}


def extract_images_from_outputs(outputs: OmniRequestOutput | Iterable[OmniRequestOutput]) -> list[Image.Image]:
    several = [outputs] if isinstance(outputs, OmniRequestOutput) else outputs
    return [image for output in several for image in output.images]
