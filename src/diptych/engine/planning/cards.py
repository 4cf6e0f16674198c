"""`Card`: the memory and the speed of one device, as far as the choice of a layout depends on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from diptych.config.interconnect import LINKS, Link
from diptych.quant import Capability

_GIB = 2**30


class Card(NamedTuple):
    """One device. Its rates are those that large kernels sustain."""

    name: str  # of the known card whose rates it is given
    bytes: int
    flops: int  # of dense matmuls in bfloat16
    memory_bytes_per_second: int
    link: Link  # what such cards usually have between them


class _Known(NamedTuple):
    name: str
    capability: Capability
    gib: float
    multiprocessors: int
    tflops: int
    memory_gb_per_second: int
    link: str


# The H200's rates are measured. The others are the data sheet's, times the share of its own that the H200 reaches:
# 0.68 for matmuls, and 0.89 for memory. GeForce cards have half the rate for float32 sums, and are taken to reach that.
_KNOWN = (
    _Known("A100", (8, 0), 79.2, 108, 212, 1810, "nvlink"),
    _Known("RTX 3060", (8, 6), 12, 28, 25, 320, "pcie4"),
    _Known("RTX 3090", (8, 6), 23.6, 82, 71, 830, "pcie4"),
    _Known("RTX A6000", (8, 6), 47.5, 84, 105, 680, "pcie4"),
    _Known("RTX 4080", (8, 9), 16, 76, 97, 640, "pcie4"),
    _Known("L4", (8, 9), 22, 58, 82, 270, "pcie4"),
    _Known("RTX 4090", (8, 9), 24, 128, 165, 900, "pcie4"),
    _Known("L40S", (8, 9), 45, 142, 246, 770, "pcie4"),
    _Known("H100", (9, 0), 79.2, 132, 677, 2980, "nvlink"),
    _Known("H200", (9, 0), 140, 132, 677, 4250, "nvlink"),
    _Known("B200", (10, 0), 179, 148, 1530, 7100, "nvlink"),
    _Known("RTX 5090", (12, 0), 32, 170, 209, 1590, "pcie5"),
    _Known("RTX PRO 6000", (12, 0), 95, 188, 340, 1590, "pcie5"),
)


def cpu_card(memory: int) -> Card:
    """Return a nominal CPU rank. Its arithmetic is so slow that communication hardly counts beside it."""
    return Card("CPU", memory, 10**11, 10**10, Link("loopback", 25e9, call_seconds=0))


def card_like(memory: int, capability: Capability | None = None, multiprocessors: int = 0) -> Card:
    """Return a card with so much memory, and with the rates of the most similar known one.

    Without a capability the memory alone decides. Matmuls are scaled by the number of multiprocessors, if it is given.
    """

    def distance(known: _Known) -> tuple[int, int, float]:
        major, minor = capability or known.capability
        sizes = abs(math.log(known.gib * _GIB / memory))
        return abs(known.capability[0] - major), abs(known.capability[1] - minor), sizes

    known = min(reversed(_KNOWN), key=distance)  # of equals, the newest
    flops = 10**12 * known.tflops * (multiprocessors or known.multiprocessors) // known.multiprocessors
    return Card(known.name, memory, flops, 10**9 * known.memory_gb_per_second, LINKS[known.link])


def visible_card(index: int) -> Card:
    """Return the card of one of this process's GPUs."""
    found = torch.cuda.get_device_properties(index)
    return card_like(found.total_memory, (found.major, found.minor), found.multi_processor_count)


def weakest(cards: Sequence[Card]) -> Card:
    """Return the card that some cards amount to if each must do the same work: the slowest, with the least memory."""
    slowest = min(cards, key=lambda card: card.flops)
    least = {name: min(getattr(card, name) for card in cards) for name in ("bytes", "memory_bytes_per_second")}
    return slowest._replace(**least)
