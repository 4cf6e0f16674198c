"""Parses a request, and decides how its images are read. Every executor does so here, so all give the same result."""

import itertools
from typing import Any, NamedTuple

from diptych.errors import ContextLengthError
from diptych.request import Request, Tag, fields_tagged, input_images, with_images, with_newest_images
from diptych.runtime.model import Model, Program
from diptych.utils.images import REDUCED_PIXELS, AlphaMode, LazyImage


class ParsedRequest(NamedTuple):
    """A request that the model has accepted."""

    request: Request
    program: Program
    warnings: list[str]  # of the fields that the family ignores, and of images that are left out


def parse_request(model: Model, request: Request) -> ParsedRequest:
    """Check a request and make its program, without using the device. The model need have no storage.

    A conversation loses its oldest images until the model takes their number, and they fit into its context.
    """
    family = model.family
    whole = with_lazy_images(request, family.has_alpha)
    request, left_out = with_newest_images(whole, family.max_images)
    warnings = family.check_request(request)
    while True:
        try:
            return ParsedRequest(request, model.program(request), warnings + left_out)
        except ContextLengthError:
            request, left_out = with_newest_images(whole, len(input_images(request)) - 1)
            if not left_out:
                raise


def with_lazy_images(request: Request, has_alpha: bool = False) -> Request:
    """Return the request with a `LazyImage` for each of its images, except for the mask.

    Large images are reduced, except where their own pixels shape the output: the first one under a mask, and the first
    one and those that steer denoising if the output is larger than a reduced image. For the same reason, the first
    one keeps its transparency under a mask. If the model `has_alpha`, all input images keep theirs.
    """
    large_output = (request.height or 0) * (request.width or 0) > REDUCED_PIXELS
    numbers = itertools.count(1)

    def lazy(source: Any, number: int | str, exact: bool, alpha_mode: AlphaMode = "white") -> LazyImage:
        if isinstance(source, LazyImage):
            return source
        return LazyImage(source, number, reduce=not exact, alpha_mode=request.alpha_mode or alpha_mode)

    def lazy_input(source: Any) -> LazyImage:
        number = next(numbers)
        if number == 1 and request.mask is not None:
            return lazy(source, number, exact=True, alpha_mode="keep")
        return lazy(source, number, exact=number == 1 and large_output, alpha_mode="keep" if has_alpha else "white")

    fields = with_images(dict(request), lazy_input)
    changes = {name: fields[name] for name in ("images", "messages") if fields[name]}
    for name in fields_tagged(Tag.IMAGE):
        if name != "mask" and fields.get(name) is not None:
            changes[name] = lazy(fields[name], f"The {name.replace('_', ' ')}", exact=large_output)
    return request.model_copy(update=changes)
