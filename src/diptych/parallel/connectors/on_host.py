"""Connectors for processes of one host. Neither makes a file, so a killed process leaves nothing behind."""

import ctypes
import mmap
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from diptych.parallel.connectors.base import Connector, Ticket


class SharedMemory(Connector):
    """Memory without a name, which the receiver opens through the sender's descriptor."""

    @contextmanager
    def offer(self, data: Tensor) -> Iterator[Ticket]:
        with open(os.memfd_create(name := f"diptych-{secrets.token_hex(8)}"), "r+b") as file:
            file.truncate(len(data))
            torch.frombuffer(mmap.mmap(file.fileno(), len(data)), dtype=torch.uint8).copy_(data)
            del data
            yield {"path": f"/proc/{os.getpid()}/fd/{file.fileno()}", "name": name}

    def fetch(self, ticket: Ticket, size: int) -> Tensor:
        """A mapping, which outlives the offer."""
        if not os.path.islink(ticket["path"]) or ticket["name"] not in os.readlink(ticket["path"]):
            raise OSError("the sender is gone, or on another host, which takes the connector 'nixl' or 'mooncake'")
        with open(ticket["path"], "rb") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), dtype=torch.uint8)


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class CudaIpc(Connector):
    """Through the driver, since torch's own sharing counts its references in a file."""

    _LAZY_PEER_ACCESS = 1

    def open(self) -> None:
        self._driver, self._mapping = ctypes.CDLL("libcuda.so.1"), threading.Lock()
        self._stream = torch.cuda.Stream(self.device)

    @contextmanager
    def offer(self, data: Tensor) -> Iterator[Ticket]:
        base, handle = ctypes.c_uint64(), _Handle()  # a handle is of a whole allocation
        self._call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(data.data_ptr()))
        self._call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        torch.cuda.current_stream().synchronize()
        yield {"handle": bytes(handle).hex(), "offset": data.data_ptr() - base.value}

    def fetch(self, ticket: Ticket, size: int) -> Tensor:
        base, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(ticket["handle"]))
        with self._mapping, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            data = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._stream.synchronize()  # which also gives this thread the context
            self._call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, self._LAZY_PEER_ACCESS)
            try:
                numbers = data.data_ptr(), base.value + ticket["offset"], size, self._stream.cuda_stream
                self._call("cuMemcpyAsync", *map(ctypes.c_uint64, numbers))
                self._stream.synchronize()
            finally:
                self._call("cuIpcCloseMemHandle", base)
        return data

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._driver, function)(*arguments):
            raise OSError(f"{function} gave CUDA's error {code}; the connector 'shared_memory' works on any GPUs")
