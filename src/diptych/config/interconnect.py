"""`Link`: how fast the GPUs of a layout reach each other. The planner and the simulated ranks both use it."""

import math
from typing import NamedTuple


class Link(NamedTuple):
    """A GPU's connection to its peers, as NCCL's collectives can use it."""

    name: str
    bytes_per_second: float  # that one rank sends, while it receives as many
    call_seconds: float = 20e-6  # the latency of a collective

    def seconds(self, sent_bytes: float, calls: float = 1) -> float:
        """Return the time of some collectives, in which one rank sends so many bytes in all."""
        return calls * self.call_seconds + sent_bytes / self.bytes_per_second

    def __str__(self) -> str:
        bandwidth = f"{self.bytes_per_second / 1e9:g} GB/s"
        return f"{self.name} at {bandwidth}" if self.name in LINKS else bandwidth


# Assumed, not measured: two thirds of the 450 GB/s that a Hopper GPU can send, and four fifths of 16 PCIe lanes.
LINKS = {link.name: link for link in (Link("nvlink", 300e9), Link("pcie4", 25e9), Link("pcie5", 50e9))}


def link_of(interconnect: str | float) -> Link:
    """Return the link that a value of the option `interconnect` names: a kind of link, or a bandwidth in GB/s."""
    text = str(interconnect).strip()
    if text.lower() in LINKS:
        return LINKS[text.lower()]
    try:
        gigabytes = float(text.removesuffix("GB/s"))  # but not Gb/s, which is an eighth of it
    except ValueError:
        gigabytes = math.nan
    if not 0.01 <= gigabytes <= 100_000:
        raise ValueError(f"it should be {', '.join(LINKS)}, or a bandwidth from 0.01 to 100000 GB/s, such as 300")
    return Link(f"{gigabytes:g}", 1e9 * gigabytes)
