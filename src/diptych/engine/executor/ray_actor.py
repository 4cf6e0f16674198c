"""The Ray actor that is a worker's parent on its node. It only relays bytes, so it starts without importing torch."""

import os
import queue
from concurrent.futures import ThreadPoolExecutor

import msgspec
import ray

from diptych.engine.executor.worker_handle import LocalWorkerHandle


class RelayedMessages(msgspec.Struct):
    """What a worker has sent since the last poll."""

    messages: list[msgspec.Raw]  # as the worker encoded them
    cause_of_death: str = ""  # empty while it lives


class WorkerActor:
    """Starts one worker as a child process, which ends when the actor does."""

    def __init__(self) -> None:
        self._received: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._parent_thread = ThreadPoolExecutor(1)  # it outlives the worker, as `LocalWorkerHandle` requires

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def device_index(self) -> int:
        """Return the index, among the visible GPUs, of the one that Ray has assigned; 0 if it has assigned none."""
        assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
        if not assigned:
            return 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",").index(assigned[0]) if visible else int(assigned[0])

    def start(self, rank: int, local_ranks: int, single_host: bool, environment: dict[str, str]) -> None:
        """Start the worker, with `environment` added to its own."""
        started = self._parent_thread.submit(
            LocalWorkerHandle, rank, [], local_ranks, single_host, self._received.put, environment
        )
        self._handle = started.result()

    def send(self, message: bytes) -> None:
        self._handle.send(message)

    def poll(self) -> bytes:
        """Wait until the worker has sent something or died, and return an encoded `RelayedMessages`."""
        received = [self._received.get()]
        while not self._received.empty():
            received.append(self._received.get())
        relayed = RelayedMessages([msgspec.Raw(message) for message in received if message is not None])
        if received[-1] is None:
            relayed.cause_of_death = self._handle.cause_of_death()
        return msgspec.msgpack.encode(relayed)
