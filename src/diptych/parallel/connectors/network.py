"""Connectors between hosts. Both move the host's memory, on ports that the system picks."""

import base64
import importlib.util
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.parallel.connectors.base import Connector, Ticket

log = logging.getLogger("diptych")


def _import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"The connector {extra!r} cannot be loaded ({error}); install the extra {extra!r}.") from None


def _check(code: int, doing: str) -> None:
    if code:
        raise OSError(f"Mooncake gave the error {code} while {doing}")


class Mooncake(Connector):
    SETTINGS: ClassVar[Mapping[str, Any]] = {"host": "auto", "protocol": "tcp", "device_name": ""}

    def open(self) -> None:
        library, host = _import("mooncake.engine", "mooncake"), self.settings["host"]
        log.warning("Mooncake listens on all interfaces, and lets any peer read and write; use a private network.")
        host = socket.gethostbyname(socket.gethostname()) if host == "auto" else host
        self._engine = library.TransferEngine()
        code = self._engine.initialize(host, "P2PHANDSHAKE", self.settings["protocol"], self.settings["device_name"])
        _check(code, f"starting with {self.settings}")
        self._address = f"{host}:{self._engine.get_rpc_port()}"

    @contextmanager
    def offer(self, data: Tensor) -> Iterator[Ticket]:
        with self._registered(data := data.cpu()):
            yield {"peer": self._address, "at": data.data_ptr()}

    def fetch(self, ticket: Ticket, size: int) -> Tensor:
        with self._registered(data := torch.empty(size, dtype=torch.uint8)):
            _check(self._engine.transfer_sync_read(ticket["peer"], data.data_ptr(), ticket["at"], size), "reading")
        return data

    @contextmanager
    def _registered(self, data: Tensor) -> Iterator[None]:
        _check(self._engine.register_memory(data.data_ptr(), len(data)), "registering memory")
        try:
            yield
        finally:
            self._engine.unregister_memory(data.data_ptr())


class Nixl(Connector):
    SETTINGS: ClassVar[Mapping[str, Any]] = {"backends": ["UCX"]}

    def open(self) -> None:
        library = _import(next(filter(importlib.util.find_spec, ["nixl", "nixl_cu13", "nixl_cu12"]), "nixl"), "nixl")
        strict = library.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        config = library.nixl_agent_config(backends=list(self.settings["backends"]), sync_mode=strict)
        self._agent, self._reading = library.nixl_agent(secrets.token_hex(8), config), threading.Lock()

    @contextmanager
    def offer(self, data: Tensor) -> Iterator[Ticket]:
        with self._registered(data := data.cpu()) as memory:
            metadata = self._agent.get_partial_agent_metadata(memory, True)
            yield {"agent": base64.b64encode(metadata).decode(), "at": data.data_ptr()}

    def fetch(self, ticket: Ticket, size: int) -> Tensor:
        agent, deadline = self._agent, time.monotonic() + self.timeout
        with self._reading, self._registered(data := torch.empty(size, dtype=torch.uint8)):
            peer = agent.add_remote_agent(base64.b64decode(ticket["agent"]))
            try:
                sides = (agent.get_xfer_descs([(at, size, 0)], "DRAM") for at in (data.data_ptr(), ticket["at"]))
                state = agent.transfer(transfer := agent.initialize_xfer("READ", *sides, peer))
                while state == "PROC" and time.monotonic() < deadline:
                    time.sleep(0.001)
                    state = agent.check_xfer_state(transfer)
                agent.release_xfer_handle(transfer)
            finally:
                agent.remove_remote_agent(peer)  # or it would keep the keys of memory that the peer has freed
        if state != "DONE":
            raise OSError(f"NIXL's transfer ended in the state {state}")
        return data

    @contextmanager
    def _registered(self, data: Tensor) -> Iterator[Any]:
        memory = self._agent.register_memory([(data.data_ptr(), len(data), 0, "")], "DRAM")
        try:
            yield memory
        finally:
            self._agent.deregister_memory(memory)
