"""The main program of a worker process, which holds one rank.

A worker never exits by itself, even after an error: its parent kills it. Otherwise its peers would report broken
connections, which would hide the real error.
"""

import ctypes
import logging
import os
import queue
import signal
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from diptych.config.options import Options
from diptych.engine.executor.channel import Channel
from diptych.engine.executor.heartbeat import Heartbeat
from diptych.engine.executor.interface import gloo_interface
from diptych.engine.executor.lockstep import Lockstep
from diptych.engine.executor.messages import (
    ErrorData,
    LogRecord,
    RequestEvent,
    WorkerConfig,
    WorkerStatus,
    decode,
    encode,
    printable,
)
from diptych.engine.executor.protocol import explain_end
from diptych.engine.executor.rendezvous import open_store, status_publisher
from diptych.engine.executor.serialization import WorkerEvent, pack_event, plain_dict
from diptych.engine.planning.hardware import choose_device
from diptych.engine.startup import start
from diptych.errors import explain
from diptych.loader.hub import pin_snapshots
from diptych.models import open_family
from diptych.parallel import waiting
from diptych.parallel.world import ProcessWorld
from diptych.runtime.kv_transfer import HandoffMetadata

log = logging.getLogger("diptych")

_COLLECTIVE_TIMEOUT = timedelta(days=1)  # in effect none: the parent's watchdog decides what is a hang
_PR_SET_PDEATHSIG = 1


class _LogForwarder(logging.Handler):
    """Sends this process's log records to its parent."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(encode(LogRecord(record.levelno, printable(record.getMessage()))))


class Worker:
    """Loads one rank's share of the model and runs its step loop, on the commands in `inbox`."""

    def __init__(self, config: WorkerConfig, channel: Channel, inbox: queue.SimpleQueue[bytes]) -> None:
        self._config = config
        self._channel = channel
        self._inbox = inbox
        self._publish = status_publisher(config.store, config.rank)
        self._heartbeat = Heartbeat(config.rank, config.options.get("device"), self._send_status)
        # Its traceback keeps all tensors alive. In a dead CUDA context, freeing one could abort the process.
        self._failure: Exception | None = None

    def run(self) -> None:
        """Serve until told to stop or until something fails, and report which of the two happened."""
        signal.signal(signal.SIGTERM, self._note_sigterm)
        self._heartbeat.start()
        try:
            self._serve()
            self._heartbeat.update(state="stopped")
        except Exception as cause:
            self._failure = cause
            if self._heartbeat.lockstep is None:
                error = explain(cause, "loading the model")
            elif self._config.degrees.ranks > 1:  # asking the GPU could wait forever for a collective
                error = explain(cause, "running the step loop")
            else:
                error = explain_end(cause, self._device, "running the step loop")
            in_collective = isinstance(error.__cause__, waiting.CommunicationError)
            self._heartbeat.update(state="failed", error=ErrorData.of(error), failed_in_collective=in_collective)

    def look_ahead(self, message: bytes) -> None:
        """Show the step loop a command that waits in its inbox. The channel's thread calls this."""
        if lockstep := self._heartbeat.lockstep:
            lockstep.look_ahead(message)

    def _serve(self) -> None:
        config = self._config
        options = Options(**config.options)
        self._device = device = choose_device(options)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            self._heartbeat.watch_compilation()
        pin_snapshots(config.snapshots)
        with waiting.FOR_PEERS:
            store, ranks = open_store(config.store), config.degrees.ranks
            store.set_timeout(_COLLECTIVE_TIMEOUT)
            if config.store.port and (interface := gloo_interface(store, config.store.location, config.rank, ranks)):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            dist.init_process_group(
                "gloo", store=store, rank=config.rank, world_size=ranks, timeout=_COLLECTIVE_TIMEOUT
            )
        world = ProcessWorld(config.degrees, device)
        if device.type == "cuda" and world.ranks_per_device > 1:
            log.warning(
                "%d ranks share one GPU, which tests a layout but is slower than one rank.", world.ranks_per_device
            )
        loaded = start(*open_family(os.fsdecode(config.model), options), options, world, config.phase)
        lockstep = Lockstep(loaded, world, self._inbox, self._send_event)
        self._heartbeat.lockstep = lockstep
        self._heartbeat.update(state="running", settings=plain_dict(loaded.settings), load_seconds=loaded.load_seconds)
        lockstep.run()

    def _note_sigterm(self, *signal_details: object) -> None:
        """Only report the signal: the parent knows whether it is draining, or whether this is a failure."""
        self._heartbeat.got_sigterm = True

    def _send_status(self, status: WorkerStatus) -> None:
        data = encode(status)
        self._channel.send(data)
        self._publish(data)

    def _send_event(self, request_id: int, event: WorkerEvent) -> None:
        # Every rank sends its handoff, because each holds other KV heads.
        if not self._config.reports and not isinstance(event, HandoffMetadata):
            return
        try:
            data = encode(RequestEvent(request_id, pack_event(event)))
        except Exception as error:  # it fails this request alone
            data = encode(RequestEvent(request_id, ErrorData.of(explain(error, "sending the request's output"))))
        self._channel.send(data)


def main(descriptor: int) -> None:
    """Run a worker whose channel to its parent is the socket `descriptor`. This never returns."""
    # The channel's closing also reveals the parent's death, but not to a process that is frozen.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    worker: Worker | None = None

    def receive(message: bytes | None) -> None:
        if message is None:
            os._exit(1)
        inbox.put(message)
        if worker:
            worker.look_ahead(message)

    channel = Channel(descriptor, receive)
    config: WorkerConfig = decode(inbox.get(), WorkerConfig)
    log.setLevel(logging.INFO)
    log.addHandler(_LogForwarder(channel) if config.reports else logging.NullHandler())
    worker = Worker(config, channel, inbox)
    worker.run()
    threading.Event().wait()
