"""Connectors, which move tensors from one stage's process to another's."""

from collections.abc import Mapping

from diptych.parallel.connectors.base import Connector, Descriptor
from diptych.parallel.connectors.network import Mooncake, Nixl
from diptych.parallel.connectors.on_host import CudaIpc, SharedMemory

__all__ = ["CONNECTORS", "Connector", "Descriptor"]

CONNECTORS: Mapping[str, type[Connector]] = {
    "shared_memory": SharedMemory,
    "cuda_ipc": CudaIpc,
    "mooncake": Mooncake,
    "nixl": Nixl,
}
