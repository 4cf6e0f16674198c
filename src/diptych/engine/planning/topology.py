"""`Topology`: the cards that the ranks of a layout run on, and the links between them."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import torch

from diptych.config.interconnect import LINKS, Link, link_of
from diptych.config.options import Options
from diptych.engine.planning.cards import Card, card_like, cpu_card, visible_card, weakest
from diptych.engine.planning.hardware import Machine
from diptych.parallel import Degrees, peers
from diptych.parallel.world import World

_BETWEEN_HOSTS = link_of(25)  # assumed: a network of 200 Gbit/s for each GPU


class Topology(NamedTuple):
    """The hardware of one replica."""

    cards: tuple[Card, ...]  # by rank
    link: Link  # within a host
    link_source: str = "assumed"  # or "detected", or "given"
    ranks_per_host: int | None = None  # None if there is one host

    def link_across(self, ranks: int) -> Link:
        """Return the link of a group whose members lie within so many consecutive ranks."""
        if self.ranks_per_host is None or self.ranks_per_host % ranks == 0:
            return self.link
        return min(self.link, _BETWEEN_HOSTS, key=lambda link: link.bytes_per_second)

    @property
    def host_bytes_per_second(self) -> float:
        """The rate at which offloaded weights reach a GPU. Cards with NVLink are taken to have PCIe 5."""
        return min(self.link.bytes_per_second, LINKS["pcie5"].bytes_per_second)

    def pipeline_cards(self, degrees: Degrees) -> list[Card]:
        """Return the card that each pipeline rank's GPUs amount to."""
        size = degrees.ranks_per_layer
        return [weakest(self.cards[first : first + size]) for first in range(0, degrees.ranks, size)]

    def of_replica(self, replicas: int) -> "Topology":
        """Return what each replica can count on, if so many divide these cards among them."""
        ranks = len(self.cards) // replicas
        return self._replace(cards=tuple(weakest(self.cards[rank::ranks]) for rank in range(ranks)))

    def agreed(self, world: World) -> "Topology":
        """Return one topology on all of a launcher's processes, of which each knows only its own card and link."""

        def gather(value: int) -> list[int]:
            return world.all_reduce_min([value if rank == world.rank else 2**62 for rank in range(len(self.cards))])

        own = self.cards[world.rank]
        rows = zip(*map(gather, (own.bytes, own.flops, own.memory_bytes_per_second)), strict=True)
        cards = tuple(Card(own.name, size, flops, bandwidth, own.link) for size, flops, bandwidth in rows)
        link = _link_at(min(gather(round(self.link.bytes_per_second))))
        ranks_per_host = min(gather(self.ranks_per_host or len(cards)))
        return Topology(cards, link, self.link_source, ranks_per_host if ranks_per_host < len(cards) else None)


def find_topology(machine: Machine, options: Options, replicas: Sequence[Sequence[int]]) -> Topology:
    """Describe the devices that some replicas have. They run one layout, so each rank counts as its weakest card.

    A GPU that this process cannot see, such as one that Ray will choose, is taken to be like the machine's own.
    """
    launch, ranks = machine.launch, len(replicas[0])
    is_real = machine.on_gpu and not machine.assumed_cards
    visible = torch.cuda.device_count() if is_real else 0
    if options.names_a_gpu or (is_real and options.distributed_executor_backend == "ray"):
        replicas = [[machine.device.index or 0] * ranks]
    elif launch and ranks == launch.ranks:  # every host numbers its GPUs from the first
        replicas = [[replicas[0][rank % launch.local_ranks] for rank in range(ranks)]]

    def card(device: int) -> Card:
        if machine.assumed_cards:
            return machine.assumed_cards[device % len(machine.assumed_cards)]
        if not machine.on_gpu:
            return cpu_card(machine.bytes)
        return visible_card(device) if device < visible else card_like(machine.bytes, machine.capability)

    cards = tuple(weakest([card(device) for device in devices]) for devices in zip(*replicas, strict=True))
    ranks_per_host = launch.local_ranks if launch and launch.local_ranks < ranks else None
    if options.interconnect:
        return Topology(cards, link_of(options.interconnect), "given", ranks_per_host)
    gpus = range(visible) if options.distributed_executor_backend == "ray" else sorted({*replicas[0]})
    if len(gpus) > 1 and gpus[-1] < visible and (link := detect_link(gpus)):
        return Topology(cards, link, "detected", ranks_per_host)
    usual = min((each.link for each in cards), key=lambda link: link.bytes_per_second)
    return Topology(cards, usual, "assumed", ranks_per_host)


def detect_link(gpus: Sequence[int]) -> Link:
    """Return the slowest link among some visible GPUs.

    Peers with native atomics have NVLink. Bridges between pairs do not count, since a collective runs at the rate of
    its slowest hop. If the driver does not describe the PCIe links, they are taken to be PCIe 4.
    """
    if not any(peers.find_obstacle(gpu, gpus, one_host=True) for gpu in gpus):
        return LINKS["nvlink"]
    lanes_of_pcie4 = [lanes * 2.0 ** (generation - 4) for generation, lanes in _pcie_links(gpus)]
    return _link_at(LINKS["pcie4"].bytes_per_second * min(lanes_of_pcie4, default=16) / 16)


def _link_at(bytes_per_second: float) -> Link:
    """Return the link of a bandwidth, with its name if it has one."""
    named = [link for link in LINKS.values() if link.bytes_per_second == bytes_per_second]
    return named[0] if named else link_of(bytes_per_second / 1e9)


def _pcie_links(gpus: Sequence[int]) -> list[tuple[int, int]]:
    """Return the generation and the lanes that each GPU can have in its slot. An idle link runs slower than that."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    ids = ",".join(f"GPU-{peers.gpu_id(gpu)}" for gpu in gpus)
    command = [program, f"--id={ids}", "--query-gpu=pcie.link.gen.max,pcie.link.width.max", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=30, text=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [(int(generation), int(lanes)) for generation, lanes in re.findall(r"^([1-9]), ([1-9]\d*)", output, re.M)]
