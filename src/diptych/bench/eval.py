"""Fixed requests for the built-in model, each with a judge that reads the result with plain geometry."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

from diptych.bench.shapes import COLORS, KINDS, Shape, draw, held_out, read, scatter
from diptych.request import Request
from diptych.result import Result

_IN_PLACE = 6  # pixels by which a kept shape's centre or radius may move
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
    request: Request
    judge: Callable[[Result], bool] | None = None


class _Wish(NamedTuple):
    size: str
    color: str
    kind: str

    @classmethod
    def random(cls, rng: random.Random) -> "_Wish":
        return cls(rng.choice(["", "", "small", "large"]), rng.choice(list(COLORS)), rng.choice(KINDS))

    def __str__(self) -> str:
        words = " ".join(filter(None, self))
        return f"{'an' if words.startswith('o') else 'a'} {words}"

    def fits(self, shape: Shape) -> bool:
        sized = {"": True, "small": shape.radius < _SMALL, "large": shape.radius > _LARGE}[self.size]
        return sized and (shape.color, shape.kind) == (self.color, self.kind)


def _one_shape(rng: random.Random) -> Question:
    wish = _Wish.random(rng)

    def judge(result: Result) -> bool:
        return [wish.fits(shape) for shape in read(result.images[0])] == [True]

    return Question(Request(prompt=f"{rng.choice(_OPENINGS)}{wish}"), judge)


def _relation(rng: random.Random) -> Question:
    first, second = _Wish.random(rng), _Wish.random(rng)
    relation, (x, y) = rng.choice(list(_RELATIONS.items()))

    def judge(result: Result) -> bool:
        shapes = sorted(read(result.images[0]), key=lambda shape: shape.x * x + shape.y * y)
        if len(shapes) != 2:
            return False
        a, b = shapes
        along, across = (b.x - a.x) * x + (b.y - a.y) * y, (b.x - a.x) * y + (b.y - a.y) * x
        return first.fits(a) and second.fits(b) and along > abs(across)

    return Question(Request(prompt=f"{rng.choice(_OPENINGS)}{first} {relation} {second}"), judge)


def _scene(rng: random.Random) -> list[Shape]:
    """One to three shapes of different kinds, anywhere."""
    kinds = rng.sample(KINDS, rng.randint(1, 3))
    return scatter([(kind, rng.choice(list(COLORS))) for kind in kinds], rng, (22, 48))


def _edit(rng: random.Random) -> Question:
    subject, *rest = scene = _scene(rng)
    name = rng.choice([f"the {subject.kind}", f"the {subject.color} {subject.kind}", *["it"] * (not rest)])
    if rest and rng.random() < 0.5:
        prompt, wanted = f"{rng.choice(['remove', 'delete', 'erase', 'take away'])} {name}", rest
    else:
        color = rng.choice([color for color in COLORS if color != subject.color])
        prompt = f"{rng.choice(['make', 'paint', 'turn'])} {name} {color}"
        wanted = [subject._replace(color=color), *rest]
    return Question(
        Request(prompt=prompt, images=[draw(scene)]), lambda result: matches(read(result.images[0]), wanted)
    )


def _description(rng: random.Random) -> Question:
    scene = _scene(rng)
    prompt = rng.choice(["describe the picture", "what is in this image?", "what do you see?"])

    def judge(result: Result) -> bool:
        named = re.findall(rf"(\w+) ({'|'.join(KINDS)})", result.text)
        return sorted(named) == sorted((shape.color, shape.kind) for shape in scene)

    return Question(Request(prompt=prompt, images=[draw(scene)], output="text"), judge)


def matches(found: Sequence[Shape], wanted: Sequence[Shape]) -> bool:
    """Whether a picture holds exactly these shapes, each in its place."""

    def same(a: Shape, b: Shape) -> bool:
        return a[:2] == b[:2] and max(abs(a.x - b.x), abs(a.y - b.y), abs(a.radius - b.radius)) <= _IN_PLACE

    return len(found) == len(wanted) and all(any(same(a, b) for a in found) for b in wanted)


TASKS = {"one shape": _one_shape, "two with a relation": _relation, "edit": _edit, "description": _description}


def questions(task: str, samples: int) -> list[Question]:
    """The same on every run. A prompt that paints is one that training left out; so is every input image."""

    def unseen() -> Iterator[Question]:
        rng = random.Random(f"exam {task}")
        for seed in count():
            request, judge = TASKS[task](rng)
            if request.output == "text" or held_out(request.prompt or ""):
                yield Question(request.model_copy(update={"seed": seed}), judge)

    return list(islice(unseen(), samples))
