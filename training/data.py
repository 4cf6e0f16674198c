"""What the built-in model is taught: random prompts, each with its reasoning, answer and pictures."""

import random
import string
from collections.abc import Sequence
from typing import NamedTuple

from diptych.bench.shapes import COLORS, KINDS, SIDE, Shape, scatter


class Lesson(NamedTuple):
    prompt: str
    source: Sequence[Shape] = ()  # the input image
    target: Sequence[Shape | None] = ()  # the picture; for an edit, what becomes of each shape of the source
    thought: str = ""
    text: str = ""  # the recaption, or the answer


NUMBERS = ("none", "one", "two", "three")
SIZES = {"small": ["small", "small", "little", "tiny"], "medium": ["medium"], "large": ["large", "big", "big", "huge"]}
RADII = {1: (28, 50, 76), 2: (23, 38, 51), 3: (20, 28, 34)}  # by the number of shapes, for each of SIZES
SPREAD = {1: 68, 2: 63, 3: 81}  # from the middle to the other places
PLACES = ("top-left", "top", "top-right", "left", "middle", "right", "bottom-left", "bottom", "bottom-right")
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
PICTURE = "the picture|the image|this picture|this image|this|the photo|it|the scene|the drawing"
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
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def one(*words: str) -> str:
    phrase = " ".join(filter(None, words))
    return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"


class Teacher(random.Random):
    def pick(self, choices: str) -> str:
        return self.choice(choices.split("|"))

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def typed(self, text: str, ending: str = "|||.|.|!") -> str:
        """As people write it. The tokenizer ignores case."""
        text = ("please " * self.chance(0.06) + text + self.pick(" please|, please") * self.chance(0.04)).replace(
            " ,", ","
        )
        return (text.replace("colour", "color") if self.chance(0.5) else text) + self.pick(ending)

    def with_stray_word(self, prompt: str) -> str:
        """Now and then, so that an unknown word does not ruin the rest."""
        words = prompt.split(" ")
        if self.chance(0.04):
            words.insert(
                self.randint(0, len(words)), "".join(self.choices(string.ascii_lowercase, k=self.randint(3, 7)))
            )
        return " ".join(words)

    def painting(self) -> Lesson:
        count = self.choice([1, 1, 1, 2, 2, 2, 2, 2, 3, 3])
        looks, names = zip(*(self._wish() for _ in range(count)), strict=True)
        if count == 1:
            slot_mapping, wish = (4,), names[0]
            if self.chance(0.3):
                slot_mapping = (self.randrange(9),)
                wish += f" {self._at(slot_mapping[0])}"
        elif self.chance(0.08):
            size, color, kind = looks[0]
            looks, slot_mapping = [looks[0]] * count, self.choice(ROWS if count == 2 else TRIOS)
            adjectives = f"{self.choice(SIZES[size])} " * (size != "medium") + color
            wish = f"{self.choice([NUMBERS[count], NUMBERS[count], str(count)])} {adjectives} {kind}s"
        elif count == 3:
            slot_mapping, wish = (
                self.choice(TRIOS),
                self.pick("{}, {} and {}|{}, {}, and {}|{} and {} and {}|{}, {}, {}"),
            )
            wish = wish.format(*names)
        else:
            phrases, layouts = self.choice(RELATIONS)
            slot_mapping, wish = self.choice(layouts), f"{names[0]} {self.pick('|' * 9 + 'is |that is ')}"
            wish += f"{self.pick(phrases)} {names[1]}"
            if self.chance(0.1):
                wish = listing([f"{name} {self._at(place)}" for name, place in zip(names, slot_mapping, strict=True)])

        opening = (
            "draw|draw|paint|draw me|show me|show|make|create|generate|i want|give me|can you draw|there is|picture of"
        )
        opening += (
            "|a picture of|an image of|a drawing of|draw a picture of|generate an image of|i would like|render|sketch"
        )
        ground = f" on a {self.pick('pale|white|plain|light')} {self.pick('ground|background')}" * self.chance(0.06)
        prompt = self.typed(f"{self.pick(opening)} " * self.chance(0.5) + wish + ground)
        shapes = [self._place(*look, place, count) for look, place in zip(looks, slot_mapping, strict=True)]
        plan = [f"{one(*look)} at the {PLACES[place]}" for look, place in zip(looks, slot_mapping, strict=True)]
        thought = f"{NUMBERS[count]} shape{'s' * (count > 1)}: {listing([kind for _, _, kind in looks])}."
        return Lesson(prompt, (), shapes, thought, f"{listing(plan)}.")

    def edit(self) -> Lesson:
        source = self.denoise_inputs()
        name, chosen = self._refer(source, self.choice(source) if self.chance(0.96) else self.denoise_inputs()[0])
        if len(source) == 1 and self.chance(0.5):
            name, chosen = self.pick("it|it|it|the shape|this"), source
        action = self.choice(["colour"] * 5 + ["remove"] * (3 if len(source) > 1 else 1) + ["kind"])
        if action == "remove":
            change, prompt = None, f"{self.pick('remove|remove|delete|erase|take away|get rid of|take out')} {name}"
        elif action == "kind":
            change, forms = (
                {"kind": self.choice(KINDS)},
                "make {} a {}|turn {} into a {}|change {} to a {}|replace {} with a {}",
            )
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
            f"the {old.color} {old.kind} {f'becomes {one(new.color, new.kind)}' if new else 'goes'}"
            for old, new in zip(source, target, strict=True)
            if new != old
        ]
        prompt = self.typed(self.pick("now |can you ") * self.chance(0.06) + prompt)
        return Lesson(
            prompt, source, target, f"i see {self._describe(source)}", f"{listing(steps or ['nothing changes'])}."
        )

    def question(self) -> Lesson:
        source = self.denoise_inputs()
        shape, anything = self.choice(source), self.denoise_inputs()[0]
        name, chosen = self._refer(source, shape)
        if len(source) == 1 and self.chance(0.5):
            name = self.pick("it|this|the shape")
        color = self.pick(f"{anything.color} |||")
        asked = [s for s in source if s.kind == anything.kind and color.strip() in ("", s.color)]
        there = self.pick(f" are there| do you see| are in {self.pick(PICTURE)}| are there in the picture|")
        describe = (
            "describe {0}|describe {0}|what is in {0}|what do you see|what is this|what does {0} show|caption {0}"
        )
        describe += "|tell me about {0}|what do you see in {0}|what shapes are in {0}|describe what you see|describe"
        where = [PLACES[3 * int(s.y > 100) + 3 * int(s.y > 156) + int(s.x > 100) + int(s.x > 156)] for s in chosen]
        other, relation = self.choice(source), self.pick("left of|right of|above|below")
        lead = {"left of": other.x - shape.x, "right of": shape.x - other.x, "above": other.y - shape.y}
        prompt, answer = self.choice(
            [(self.pick(describe).format(self.pick(PICTURE)), self._describe(source))] * 6
            + [
                (
                    self.pick("what colour is |which colour is |what is the colour of ") + name,
                    listing([s.color for s in chosen]),
                )
            ]
            * 2
            + [
                (f"{self.pick('what|which')} shape is {self.pick(f'{name}|{shape.color}')}", None),
                (f"how many {self.pick('shapes|shapes|objects|things')}{there}", NUMBERS[len(source)]),
                (f"how many {color}{anything.kind}s{there}", NUMBERS[len(asked)]),
                (f"{self.pick('is there|do you see')} {one(color.strip(), anything.kind)}", "yes" if asked else "no"),
                (f"where is {name}", listing([f"at the {place}" for place in where])),
                (
                    f"is the {shape.color} {shape.kind} {relation} the {other.color} {other.kind}",
                    "yes" if lead.get(relation, shape.y - other.y) > 0 else "no",
                ),
            ]
        )
        if answer is None:
            meant = chosen if prompt.endswith(name) else [s for s in source if s.color == shape.color]
            answer = listing([one(s.kind) for s in meant])
        return Lesson(self.typed(prompt, "||.|?|?"), source, text=answer.rstrip(".") + ".")

    def chat(self) -> Lesson:
        kind, color = self.choice(KINDS), self.choice(list(COLORS))
        parts, sides = self.pick("sides|corners|edges"), {"circle": "none", "square": "four", "triangle": "three"}[kind]
        prompts, answer = self.choice(
            [*FACTS.items()]
            + [
                (f"how many {parts} does a {kind} have|how many {parts} has a {kind}", f"{sides}."),
                (f"what is a {kind}|describe a {kind}|tell me about {kind}s", OUTLINES[kind]),
                (f"what colour is {one(color, kind)}|what is the colour of {one(color, kind)}", f"{color}."),
                (f"what shape is {one(color, kind)}", f"a {kind}."),
                (f"is a {kind} round", "yes." if kind == "circle" else "no."),
            ]
            * 3
        )
        return Lesson(self.typed(self.pick(prompts), "|?|?|."), text=answer)

    def denoise_inputs(self) -> list[Shape]:
        """Any picture that a user might bring, in the order in which it is described."""
        count, colours = self.choice([1, 1, 2, 2, 2, 3, 3]), list(COLORS)
        kinds = self.sample(KINDS, count) if self.chance(0.6) else self.choices(KINDS, k=count)
        looks = sorted(
            zip(kinds, self.choices(colours, k=count), strict=True), key=lambda k: (colours.index(k[1]), k[0])
        )
        return scatter(looks, self, (17, {1: 95, 2: 62, 3: 50}[count]))

    def _wish(self) -> tuple[tuple[str, str, str], str]:
        """A shape's size, colour and kind, and words for it that may leave some of them open."""
        size, color, kind = self.choice([*SIZES, "medium", "medium"]), self.choice(list(COLORS)), self.choice(KINDS)
        noun = self.pick({"circle": "disc|dot|ball", "square": "box|block", "triangle": "triangle"}[kind])
        words = [
            self.choice(SIZES[size]) * (size != "medium" or self.chance(0.1)),
            self.pick("filled|solid|bright") * self.chance(0.03),
            color * self.chance(0.95),
            noun if self.chance(0.06) else "shape" if self.chance(0.02) else kind,
        ]
        bare = " ".join(filter(None, words))
        forms = [one(*words)] * 16 + [bare, bare, f"one {bare}", f"the {bare}", f"a single {bare}"]
        return (size, color, kind), self.choice(
            [*forms, f"{one(words[0], kind)} {self.pick('in|that is|coloured')} {color}"]
        )

    def _at(self, place: int) -> str:
        name = self.pick("middle|centre|center") if place == 4 else PLACES[place].replace("-", self.pick(" | |-"))
        return f"{self.pick('at|in|on')} the {name}{' corner' * (place in (0, 2, 6, 8) and self.chance(0.3))}"

    def _place(self, size: str, color: str, kind: str, place: int, count: int) -> Shape:
        radius = RADII[count][list(SIZES).index(size)] * self.uniform(0.95, 1.05)
        spread = min(SPREAD[count], SIDE / 2 - radius - 10)
        y, x = (SIDE / 2 + (step - 1) * spread + self.uniform(-1, 1) * (8 - 2 * count) for step in divmod(place, 3))
        return Shape(kind, color, x, y, radius)

    def _refer(self, scene: Sequence[Shape], shape: Shape) -> tuple[str, list[Shape]]:
        """Words for `shape`, and all that they fit."""
        color, kind = self.choice([("", shape.kind)] * 3 + [(shape.color, shape.kind)] * 2 + [(shape.color, "")])
        fitting = [s for s in scene if color in ("", s.color) and kind in ("", s.kind)]
        noun = (kind or self.pick("one|shape")) + "s" * (len(fitting) > 1 and self.chance(0.6))
        return " ".join(filter(None, ["the", color, noun])), fitting

    def _describe(self, scene: Sequence[Shape]) -> str:
        return f"{listing([one(shape.color, shape.kind) for shape in scene])}."
