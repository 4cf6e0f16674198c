"""Ways for tensors to pass from one stage's process to another's."""

from collections.abc import Mapping

from diptych.parallel.connectors.base import Connector, Ticket
from diptych.parallel.connectors.network import Mooncake, Nixl
from diptych.parallel.connectors.on_host import CudaIpc, SharedMemory

__all__ = ["CONNECTORS", "Connector", "Ticket"]

CONNECTORS: Mapping[str, type[Connector]] = {
    "shared_memory": SharedMemory,
    "cuda_ipc": CudaIpc,
    "mooncake": Mooncake,
    "nixl": Nixl,
}
