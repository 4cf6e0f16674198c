"""The built-in model's training data: random prompts, each with its reasoning or answer and its images.

The tokenizer and the weights were made from exactly these strings and this order of random draws. Changing either means
training the model again.
"""

import random
import string
from collections.abc import Sequence
from typing import NamedTuple

from diptych.bench.shapes import COLORS, KINDS, SIDE, Shape, scatter_shapes


class Example(NamedTuple):
    """One training example."""

    prompt: str
    source: Sequence[Shape] = ()  # the input image
    target: Sequence[Shape | None] = ()  # the output image; for an edit, what becomes of each shape of the source
    thought: str = ""
    text: str = ""  # the recaption, or the answer


NUMBERS = ("none", "one", "two", "three")
SIZES = {"small": ["small", "small", "little", "tiny"], "medium": ["medium"], "large": ["large", "big", "big", "huge"]}
RADII = {1: (28, 50, 76), 2: (23, 38, 51), 3: (20, 28, 34)}  # by the number of shapes, for each of SIZES
SPREAD = {1: 68, 2: 63, 3: 81}  # pixels from the middle cell to its neighbors, by the number of shapes
# Shapes are placed on a 3 x 3 grid. ROWS, COLUMNS and TRIOS list the cells that two or three shapes may take.
CELLS = ("top-left", "top", "top-right", "left", "middle", "right", "bottom-left", "bottom", "bottom-right")
ROWS, COLUMNS = [(3, 5), (3, 5), (0, 2), (6, 8)], [(1, 7), (1, 7), (0, 6), (2, 8)]
TRIOS = [(3, 4, 5), (1, 4, 7), (0, 4, 8), (6, 4, 2), (1, 6, 8), (0, 2, 7)]
RELATIONS = [  # phrases, and where they put the first shape and the second
    ("left of|left of|to the left of|on the left of|on the left side of", ROWS),
    ("right of|right of|to the right of|on the right of|on the right side of", [pair[::-1] for pair in ROWS]),
    ("above|above|over|on top of", COLUMNS),
    ("below|below|under|beneath|underneath", [pair[::-1] for pair in COLUMNS]),
    ("next to|beside|near", ROWS),
    ("and|and|and|with|,|plus", [*ROWS, (1, 7), (0, 8), (6, 2)]),
]
IMAGE_PHRASES = "the picture|the image|this picture|this image|this|the photo|it|the scene|the drawing"
FACTS = {
    "hello|hi|hey|hello there|good morning": "hello! ask me to draw a shape.",
    "who are you|what are you|what is your name": "a tiny demonstration model that draws shapes.",
    "what can you do|help|help me|what do you do": "i draw, edit and describe circles, squares and triangles.",
    "what can you draw|what shapes do you know|which shapes can you draw|name three shapes|name the shapes": (
        "circles, squares and triangles."
    ),
    "what colours do you know|which colours can you use|name the colours|what colours can you draw": (
        "red, orange, yellow, green, blue and purple."
    ),
    "which shape is round|what shape is round|which shape has no corners|what shape is a ball": "a circle.",
    "which shape has three sides|what shape has three sides|what has three corners": "a triangle.",
    "which shape has four sides|what shape has four sides|what has four corners": "a square.",
    "what do red and yellow make|mix red and yellow": "orange.",
    "what do blue and yellow make|mix blue and yellow": "green.",
    "what do red and blue make|mix red and blue": "purple.",
    "what colour is the sky|what colour is the sea": "blue.",
    "what colour is grass": "green.",
    "what colour is the sun|what colour is a banana": "yellow.",
    "thanks|thank you": "you are welcome.",
    "describe the picture|describe the image|what do you see|what is in the picture": "there is no picture.",
}
OUTLINES = {"circle": "a round shape with no corners.", "square": "a shape with four equal sides."}
OUTLINES |= {"triangle": "a shape with three sides."}


def listing(items: Sequence[str]) -> str:
    """Return the items as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def with_article(*words: str) -> str:
    """Return the non-empty words as a phrase that starts with "a" or "an"."""
    phrase = " ".join(filter(None, words))
    return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"


class ExampleGenerator(random.Random):
    """A seeded source of examples. `text_to_image`, `edit`, `question` and `chat` each return one of their task."""

    def pick(self, choices: str) -> str:
        """Return one of the alternatives that `choices` separates with "|". Repeating one makes it likelier."""
        return self.choice(choices.split("|"))

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def maybe(self, text: str, probability: float) -> str:
        """Return `text` with this probability, and otherwise an empty string."""
        return text if self.chance(probability) else ""

    def as_typed(self, text: str, ending: str = "|||.|.|!") -> str:
        """Return `text` with the politeness, spelling and punctuation that people vary. The tokenizer ignores case."""
        text = self.maybe("please ", 0.06) + text + self.maybe(self.pick(" please|, please"), 0.04)
        text = text.replace(" ,", ",")
        if self.chance(0.5):
            text = text.replace("colour", "color")
        return text + self.pick(ending)

    def with_stray_word(self, prompt: str) -> str:
        """Sometimes insert a random word, so that the model learns to ignore words that it does not know."""
        words = prompt.split(" ")
        if self.chance(0.04):
            words.insert(
                self.randint(0, len(words)), "".join(self.choices(string.ascii_lowercase, k=self.randint(3, 7)))
            )
        return " ".join(words)

    def text_to_image(self) -> Example:
        """Return a prompt for one to three shapes, with a thought and a recaption that gives each its cell."""
        count = self.choice([1, 1, 1, 2, 2, 2, 2, 2, 3, 3])
        specs, names = zip(*(self._random_shape_phrase() for _ in range(count)), strict=True)
        if count == 1:
            cells, subject = (4,), names[0]
            if self.chance(0.3):
                cells = (self.randrange(9),)
                subject += f" {self._cell_phrase(cells[0])}"
        elif self.chance(0.08):
            size, color, kind = specs[0]
            specs, cells = [specs[0]] * count, self.choice(ROWS if count == 2 else TRIOS)
            size_word = self.choice(SIZES[size])
            adjectives = color if size == "medium" else f"{size_word} {color}"
            subject = f"{self.choice([NUMBERS[count], NUMBERS[count], str(count)])} {adjectives} {kind}s"
        elif count == 3:
            cells = self.choice(TRIOS)
            subject = self.pick("{}, {} and {}|{}, {}, and {}|{} and {} and {}|{}, {}, {}").format(*names)
        else:
            phrases, layouts = self.choice(RELATIONS)
            cells, subject = self.choice(layouts), f"{names[0]} {self.pick('|' * 9 + 'is |that is ')}"
            subject += f"{self.pick(phrases)} {names[1]}"
            if self.chance(0.1):
                subject = listing(
                    [f"{name} {self._cell_phrase(cell)}" for name, cell in zip(names, cells, strict=True)]
                )

        opening = (
            "draw|draw|paint|draw me|show me|show|make|create|generate|i want|give me|can you draw|there is|picture of"
        )
        opening += (
            "|a picture of|an image of|a drawing of|draw a picture of|generate an image of|i would like|render|sketch"
        )
        background = self.maybe(f" on a {self.pick('pale|white|plain|light')} {self.pick('ground|background')}", 0.06)
        prompt = self.as_typed(self.maybe(f"{self.pick(opening)} ", 0.5) + subject + background)
        shapes = [self._shape_in_cell(*spec, cell, count) for spec, cell in zip(specs, cells, strict=True)]
        captions = [f"{with_article(*spec)} at the {CELLS[cell]}" for spec, cell in zip(specs, cells, strict=True)]
        thought = f"{NUMBERS[count]} {'shapes' if count > 1 else 'shape'}: {listing([kind for _, _, kind in specs])}."
        return Example(prompt, (), shapes, thought, f"{listing(captions)}.")

    def edit(self) -> Example:
        """Return an instruction to recolor, remove or reshape something in an input image."""
        source = self.random_shapes()
        name, chosen = self._refer(source, self.choice(source) if self.chance(0.96) else self.random_shapes()[0])
        if len(source) == 1 and self.chance(0.5):
            name, chosen = self.pick("it|it|it|the shape|this"), source
        action = self.choice(["colour"] * 5 + ["remove"] * (3 if len(source) > 1 else 1) + ["kind"])
        if action == "remove":
            change, prompt = None, f"{self.pick('remove|remove|delete|erase|take away|get rid of|take out')} {name}"
        elif action == "kind":
            change = {"kind": self.choice(KINDS)}
            forms = "make {} a {}|turn {} into a {}|change {} to a {}|replace {} with a {}"
            prompt = self.pick(forms).format(name, change["kind"])
        else:
            if self.chance(0.06):
                name, chosen = self.pick("it|everything|them|them all|all the shapes"), source
            change = {"color": self.choice(list(COLORS))}
            forms = (
                "make {} {}|make {} {}|make {} {}|paint {} {}|turn {} {}|colour {} {}|recolour {} {}|change {} to {}"
            )
            forms += "|change the colour of {} to {}|recolour {} to {}"
            prompt = self.pick(forms).format(name, change["color"])
        target = [shape if shape not in chosen else change and shape._replace(**change) for shape in source]
        if target == source and self.chance(0.7):
            return self.edit()
        steps = [
            f"the {old.color} {old.kind} {f'becomes {with_article(new.color, new.kind)}' if new else 'goes'}"
            for old, new in zip(source, target, strict=True)
            if new != old
        ]
        prompt = self.as_typed(self.maybe(self.pick("now |can you "), 0.06) + prompt)
        return Example(
            prompt, source, target, f"i see {self._describe(source)}", f"{listing(steps or ['nothing changes'])}."
        )

    def question(self) -> Example:
        """Return a question about an input image, with its answer."""
        source = self.random_shapes()
        shape, anything = self.choice(source), self.random_shapes()[0]
        name, chosen = self._refer(source, shape)
        if len(source) == 1 and self.chance(0.5):
            name = self.pick("it|this|the shape")
        color = self.pick(f"{anything.color} |||")
        asked = [s for s in source if s.kind == anything.kind and color.strip() in ("", s.color)]
        there = self.pick(f" are there| do you see| are in {self.pick(IMAGE_PHRASES)}| are there in the picture|")
        describe = (
            "describe {0}|describe {0}|what is in {0}|what do you see|what is this|what does {0} show|caption {0}"
        )
        describe += "|tell me about {0}|what do you see in {0}|what shapes are in {0}|describe what you see|describe"
        where = [CELLS[3 * int(s.y > 100) + 3 * int(s.y > 156) + int(s.x > 100) + int(s.x > 156)] for s in chosen]
        other, relation = self.choice(source), self.pick("left of|right of|above|below")
        lead = {"left of": other.x - shape.x, "right of": shape.x - other.x, "above": other.y - shape.y}
        describing = self.pick(describe).format(self.pick(IMAGE_PHRASES)), self._describe(source)
        color_question = self.pick("what colour is |which colour is |what is the colour of ") + name
        prompt, answer = self.choice(
            [
                *[describing] * 6,
                *[(color_question, listing([s.color for s in chosen]))] * 2,
                (f"{self.pick('what|which')} shape is {self.pick(f'{name}|{shape.color}')}", None),
                (f"how many {self.pick('shapes|shapes|objects|things')}{there}", NUMBERS[len(source)]),
                (f"how many {color}{anything.kind}s{there}", NUMBERS[len(asked)]),
                (
                    f"{self.pick('is there|do you see')} {with_article(color.strip(), anything.kind)}",
                    "yes" if asked else "no",
                ),
                (f"where is {name}", listing([f"at the {cell}" for cell in where])),
                (
                    f"is the {shape.color} {shape.kind} {relation} the {other.color} {other.kind}",
                    "yes" if lead.get(relation, shape.y - other.y) > 0 else "no",
                ),
            ]
        )
        if answer is None:
            meant = chosen if prompt.endswith(name) else [s for s in source if s.color == shape.color]
            answer = listing([with_article(s.kind) for s in meant])
        return Example(self.as_typed(prompt, "||.|?|?"), source, text=answer.rstrip(".") + ".")

    def chat(self) -> Example:
        """Return a question without an image, with its answer."""
        kind, color = self.choice(KINDS), self.choice(list(COLORS))
        parts, sides = self.pick("sides|corners|edges"), {"circle": "none", "square": "four", "triangle": "three"}[kind]
        prompts, answer = self.choice(
            [*FACTS.items()]
            + [
                (f"how many {parts} does a {kind} have|how many {parts} has a {kind}", f"{sides}."),
                (f"what is a {kind}|describe a {kind}|tell me about {kind}s", OUTLINES[kind]),
                (
                    f"what colour is {with_article(color, kind)}|what is the colour of {with_article(color, kind)}",
                    f"{color}.",
                ),
                (f"what shape is {with_article(color, kind)}", f"a {kind}."),
                (f"is a {kind} round", "yes." if kind == "circle" else "no."),
            ]
            * 3
        )
        return Example(self.as_typed(self.pick(prompts), "|?|?|."), text=answer)

    def random_shapes(self) -> list[Shape]:
        """Return the shapes of an image that a user might bring, in the order in which they are described."""
        count, colors = self.choice([1, 1, 2, 2, 2, 3, 3]), list(COLORS)
        kinds = self.sample(KINDS, count) if self.chance(0.6) else self.choices(KINDS, k=count)
        specs = sorted(zip(kinds, self.choices(colors, k=count), strict=True), key=lambda k: (colors.index(k[1]), k[0]))
        return scatter_shapes(specs, self, (17, {1: 95, 2: 62, 3: 50}[count]))

    def _random_shape_phrase(self) -> tuple[tuple[str, str, str], str]:
        """Return a shape's size, color and kind, and a phrase for it that may leave some of them out."""
        size, color, kind = self.choice([*SIZES, "medium", "medium"]), self.choice(list(COLORS)), self.choice(KINDS)
        noun = self.pick({"circle": "disc|dot|ball", "square": "box|block", "triangle": "triangle"}[kind])
        size_word = self.choice(SIZES[size])
        words = [
            self.maybe(size_word, 0.1) if size == "medium" else size_word,
            self.maybe(self.pick("filled|solid|bright"), 0.03),
            self.maybe(color, 0.95),
            noun if self.chance(0.06) else "shape" if self.chance(0.02) else kind,
        ]
        bare = " ".join(filter(None, words))
        forms = [with_article(*words)] * 16 + [bare, bare, f"one {bare}", f"the {bare}", f"a single {bare}"]
        return (size, color, kind), self.choice(
            [*forms, f"{with_article(words[0], kind)} {self.pick('in|that is|coloured')} {color}"]
        )

    def _cell_phrase(self, cell: int) -> str:
        name = self.pick("middle|centre|center") if cell == 4 else CELLS[cell].replace("-", self.pick(" | |-"))
        phrase = f"{self.pick('at|in|on')} the {name}"
        return phrase + self.maybe(" corner", 0.3) if cell in (0, 2, 6, 8) else phrase

    def _shape_in_cell(self, size: str, color: str, kind: str, cell: int, count: int) -> Shape:
        radius = RADII[count][list(SIZES).index(size)] * self.uniform(0.95, 1.05)
        spread = min(SPREAD[count], SIDE / 2 - radius - 10)
        y, x = (SIDE / 2 + (step - 1) * spread + self.uniform(-1, 1) * (8 - 2 * count) for step in divmod(cell, 3))
        return Shape(kind, color, x, y, radius)

    def _refer(self, shapes: Sequence[Shape], shape: Shape) -> tuple[str, list[Shape]]:
        """Return a phrase that refers to `shape`, and all of `shapes` that the phrase fits."""
        color, kind = self.choice([("", shape.kind)] * 3 + [(shape.color, shape.kind)] * 2 + [(shape.color, "")])
        fitting = [s for s in shapes if color in ("", s.color) and kind in ("", s.kind)]
        noun = kind or self.pick("one|shape")
        if len(fitting) > 1:
            noun += self.maybe("s", 0.6)
        return " ".join(filter(None, ["the", color, noun])), fitting

    def _describe(self, shapes: Sequence[Shape]) -> str:
        return f"{listing([with_article(shape.color, shape.kind) for shape in shapes])}."
