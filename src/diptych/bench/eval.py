"""The built-in model's test set: fixed requests, each with a judge that checks the result by plain geometry."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

from diptych.bench.shapes import COLORS, KINDS, Shape, detect_shapes, draw_shapes, held_out, scatter_shapes
from diptych.request import Request
from diptych.result import Result

_TOLERANCE = 6  # pixels by which a kept shape's center or radius may move
_SMALL, _LARGE = 34, 44  # a small shape's radius is under the first, and a large one's over the second
_OPENINGS = ("", "", "draw ", "paint ", "a picture of ", "show me ")
_RELATIONS = {  # the direction from the first shape to the second
    "left of": (1, 0),
    "to the left of": (1, 0),
    "right of": (-1, 0),
    "to the right of": (-1, 0),
    "above": (0, 1),
    "over": (0, 1),
    "below": (0, -1),
    "under": (0, -1),
}


class Question(NamedTuple):
    """A request, and a function that says whether a result is correct if that can be told."""

    request: Request
    judge: Callable[[Result], bool] | None = None


class _ShapeSpec(NamedTuple):
    """What a prompt asks of one shape. An empty size allows any."""

    size: str
    color: str
    kind: str

    @classmethod
    def random(cls, rng: random.Random) -> "_ShapeSpec":
        return cls(rng.choice(["", "", "small", "large"]), rng.choice(list(COLORS)), rng.choice(KINDS))

    def __str__(self) -> str:
        words = " ".join(filter(None, self))
        return f"{'an' if words.startswith('o') else 'a'} {words}"

    def fits(self, shape: Shape) -> bool:
        sized = {"": True, "small": shape.radius < _SMALL, "large": shape.radius > _LARGE}[self.size]
        return sized and (shape.color, shape.kind) == (self.color, self.kind)


def _one_shape(rng: random.Random) -> Question:
    spec = _ShapeSpec.random(rng)

    def judge(result: Result) -> bool:
        return [spec.fits(shape) for shape in detect_shapes(result.images[0])] == [True]

    return Question(Request(prompt=f"{rng.choice(_OPENINGS)}{spec}"), judge)


def _relation(rng: random.Random) -> Question:
    first, second = _ShapeSpec.random(rng), _ShapeSpec.random(rng)
    relation, (x, y) = rng.choice(list(_RELATIONS.items()))

    def judge(result: Result) -> bool:
        shapes = sorted(detect_shapes(result.images[0]), key=lambda shape: shape.x * x + shape.y * y)
        if len(shapes) != 2:
            return False
        a, b = shapes
        along, across = (b.x - a.x) * x + (b.y - a.y) * y, (b.x - a.x) * y + (b.y - a.y) * x
        return first.fits(a) and second.fits(b) and along > abs(across)

    return Question(Request(prompt=f"{rng.choice(_OPENINGS)}{first} {relation} {second}"), judge)


def _random_shapes(rng: random.Random) -> list[Shape]:
    """Return one to three shapes of different kinds, at random positions."""
    kinds = rng.sample(KINDS, rng.randint(1, 3))
    return scatter_shapes([(kind, rng.choice(list(COLORS))) for kind in kinds], rng, (22, 48))


def _edit(rng: random.Random) -> Question:
    subject, *rest = shapes = _random_shapes(rng)
    names = [f"the {subject.kind}", f"the {subject.color} {subject.kind}"]
    if not rest:
        names.append("it")
    name = rng.choice(names)
    if rest and rng.random() < 0.5:
        prompt, wanted = f"{rng.choice(['remove', 'delete', 'erase', 'take away'])} {name}", rest
    else:
        color = rng.choice([color for color in COLORS if color != subject.color])
        prompt = f"{rng.choice(['make', 'paint', 'turn'])} {name} {color}"
        wanted = [subject._replace(color=color), *rest]
    return Question(
        Request(prompt=prompt, images=[draw_shapes(shapes)]),
        lambda result: matches(detect_shapes(result.images[0]), wanted),
    )


def _description(rng: random.Random) -> Question:
    shapes = _random_shapes(rng)
    prompt = rng.choice(["describe the picture", "what is in this image?", "what do you see?"])

    def judge(result: Result) -> bool:
        named = re.findall(rf"(\w+) ({'|'.join(KINDS)})", result.text)
        return sorted(named) == sorted((shape.color, shape.kind) for shape in shapes)

    return Question(Request(prompt=prompt, images=[draw_shapes(shapes)], output="text"), judge)


def matches(found: Sequence[Shape], wanted: Sequence[Shape]) -> bool:
    """Return whether exactly the wanted shapes were found, each at its position and of its size."""

    def same(a: Shape, b: Shape) -> bool:
        return a[:2] == b[:2] and max(abs(a.x - b.x), abs(a.y - b.y), abs(a.radius - b.radius)) <= _TOLERANCE

    return len(found) == len(wanted) and all(any(same(a, b) for a in found) for b in wanted)


TASKS = {"one shape": _one_shape, "two with a relation": _relation, "edit": _edit, "description": _description}


def questions(task: str, samples: int) -> list[Question]:
    """Return a task's questions, which are the same on every run.

    Training has seen neither the prompt of a request for an image, nor any input image.
    """

    def unseen() -> Iterator[Question]:
        rng = random.Random(f"exam {task}")
        for seed in count():
            request, judge = TASKS[task](rng)
            if request.output == "text" or held_out(request.prompt or ""):
                yield Question(request.model_copy(update={"seed": seed}), judge)

    return list(islice(unseen(), samples))
