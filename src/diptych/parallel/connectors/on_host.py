"""Connectors between processes of one host. Neither creates a file, so a killed process leaves nothing behind."""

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

from diptych.parallel.connectors.base import Connector, Descriptor


class SharedMemory(Connector):
    """Copies into anonymous shared memory, which the receiver opens through the sender's file descriptor."""

    @contextmanager
    def export(self, data: Tensor) -> Iterator[Descriptor]:
        name = f"diptych-{secrets.token_hex(8)}"
        with open(os.memfd_create(name), "r+b") as file:
            file.truncate(len(data))
            torch.frombuffer(mmap.mmap(file.fileno(), len(data)), dtype=torch.uint8).copy_(data)
            del data
            yield {"path": f"/proc/{os.getpid()}/fd/{file.fileno()}", "name": name}

    def fetch(self, descriptor: Descriptor, size: int) -> Tensor:
        """Return a mapping of the shared memory, which stays valid after the export has ended."""
        if not os.path.islink(descriptor["path"]) or descriptor["name"] not in os.readlink(descriptor["path"]):
            raise OSError("the sender is gone, or is on another host, which needs the connector 'nixl' or 'mooncake'")
        with open(descriptor["path"], "rb") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), dtype=torch.uint8)


class _Handle(ctypes.Structure):
    """The CUDA driver's `CUipcMemHandle`."""

    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class CudaIpc(Connector):
    """Copies between GPUs with CUDA IPC. It calls the driver itself, since torch's IPC counts references in a file."""

    _LAZY_PEER_ACCESS = 1

    def open(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._mapping = threading.Lock()
        self._stream = torch.cuda.Stream(self.device)

    @contextmanager
    def export(self, data: Tensor) -> Iterator[Descriptor]:
        base, handle = ctypes.c_uint64(), _Handle()  # a handle refers to a whole allocation, not to one tensor
        self._call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(data.data_ptr()))
        self._call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        torch.cuda.current_stream().synchronize()
        yield {"handle": bytes(handle).hex(), "offset": data.data_ptr() - base.value}

    def fetch(self, descriptor: Descriptor, size: int) -> Tensor:
        base, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(descriptor["handle"]))
        with self._mapping, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            data = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._stream.synchronize()  # this also makes the CUDA context current in this thread
            self._call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, self._LAZY_PEER_ACCESS)
            try:
                arguments = data.data_ptr(), base.value + descriptor["offset"], size, self._stream.cuda_stream
                self._call("cuMemcpyAsync", *map(ctypes.c_uint64, arguments))
                self._stream.synchronize()
            finally:
                self._call("cuIpcCloseMemHandle", base)
        return data

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._driver, function)(*arguments):
            raise OSError(f"{function} returned CUDA error {code}; the connector 'shared_memory' works on any GPUs")
