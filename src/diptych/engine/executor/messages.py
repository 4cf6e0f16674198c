"""What a rank is told, and what it reports."""

from enum import IntEnum
from typing import NamedTuple

from diptych.config.options import Options, Phase
from diptych.engine.executor.rendezvous import Address
from diptych.engine.kv_transfer import HandoffMetadata, TransferDone
from diptych.errors import DiptychError
from diptych.parallel import Degrees
from diptych.result import Event

Report = bytes | Event | HandoffMetadata | TransferDone | DiptychError  # of a request; the bytes are its fingerprint


class Assignment(NamedTuple):
    """The first message that a rank gets."""

    model: str
    options: Options  # with this rank's device
    degrees: Degrees
    phase: Phase | None
    rank: int
    address: Address
    reports: bool  # whether its parent wants its events and its log


class Kind(IntEnum):
    SUBMIT, CANCEL, STOP = range(3)


class Message(NamedTuple):
    kind: int
    number: int = 0  # of the request
    packed: bytes = b""
