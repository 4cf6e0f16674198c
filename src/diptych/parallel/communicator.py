"""The collectives and point-to-point calls from which every exchange in a group is built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from diptych.parallel import waiting

MAX_ONE_SHOT_BYTES = 2**20  # of an all-reduce in symmetric memory; above this NCCL is faster, as it moves less data

# Newer releases of torch have renamed these two, and warn of the old names.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# NCCL's kernel takes one multiprocessor for each channel. These are its usual numbers of channels, on Hopper.
NVLINK_CHANNELS, PCIE_CHANNELS = 24, 4

Pending = Callable[[], Tensor]
"""An exchange that has been started. Calling it waits, and returns the result.

On a GPU only the current stream waits, and never the host. Every exchange must be waited for, and its input must not be
written to until then.
"""


@dataclass
class Traffic:
    """Counts the collectives that one rank has called, and the bytes that it has sent."""

    calls: int = 0
    bytes: float = 0  # sent, by the usual ring algorithms

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.calls - other.calls, self.bytes - other.bytes)


@dataclass(frozen=True)
class Exchange:
    """One call, as one rank sees it."""

    input: Tensor | None  # None if the rank only receives
    output: Tensor
    sent_bytes: float
    received_bytes: float
    launch: Callable[[dist.ProcessGroup], dist.Work]  # starts the call in torch.distributed
    riders: Sequence[tuple[Tensor, Tensor]] = ()  # further inputs and outputs of an all-gather that groups several


class Communicator:
    """One rank's collectives within a group.

    This base class has no peers. It counts the traffic, and returns the rank's own data in the right shapes. That is
    enough to build a layout without starting it, and to time one rank's share of the work.
    """

    def __init__(self, rank: int, size: int, traffic: Traffic) -> None:
        self.rank, self.size, self._traffic = rank, size, traffic

    @property
    def multiprocessors(self) -> int:
        """How many of the GPU's multiprocessors a running call occupies."""
        return 0

    @property
    def has_nvlink(self) -> bool:
        """Whether the ranks reach each other over NVLink. They all give the same answer."""
        return self.multiprocessors == NVLINK_CHANNELS

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over the ranks, with the same bits on each. `x` may be overwritten."""
        return self.start_all_reduce(x)()

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Return every rank's `x`. They must all have the same shape."""
        return list(self.start_all_gather(x[None], [1] * self.size)())

    def start_all_reduce(self, x: Tensor) -> Pending:
        """Start summing `x` over the ranks. `x` may be overwritten."""
        x = x.contiguous()
        moved = self._all_reduce_bytes(x)
        return self._start(Exchange(x, x, moved, moved, lambda group: dist.all_reduce(x, group=group, async_op=True)))

    def start_reduce_scatter(self, x: Tensor, lengths: Sequence[int]) -> Pending:
        """Start summing `x` over the ranks, each of which gets its `lengths[rank]` rows. `x` may be overwritten."""
        x = x.contiguous()
        output = x.split(list(lengths))[self.rank]  # NCCL works in place if the output lies here
        moved = x.nbytes * (self.size - 1) / self.size

        def launch(group: dist.ProcessGroup) -> dist.Work:
            if not x.is_cuda:  # gloo has no reduce-scatter of uneven shares
                return dist.all_reduce(x, group=group, async_op=True)
            if len(set(lengths)) == 1:
                return _reduce_scatter_single(output, x, group=group, async_op=True)
            return dist.reduce_scatter(output, list(x.split(list(lengths))), group=group, async_op=True)

        return self._start(Exchange(output, output, moved, moved, launch))

    def start_all_gather(self, x: Tensor, lengths: Sequence[int]) -> Pending:
        """Start concatenating the ranks' `x`, each of which has its `lengths[rank]` rows."""
        x = x.contiguous()
        output = x.new_empty(sum(lengths), *x.shape[1:])
        moved = output.nbytes * (self.size - 1) / self.size

        def launch(group: dist.ProcessGroup) -> dist.Work:
            own, whole = as_bytes(x), as_bytes(output)
            shares = [as_bytes(rows) for rows in output.split(list(lengths))]
            if not x.is_cuda:  # gloo has no all-gather of uneven shares
                received, sent = [len(share) for share in shares], [len(own)] * self.size
                return dist.all_to_all_single(whole, own.repeat(self.size), received, sent, group, async_op=True)
            if len(set(lengths)) == 1:
                return _all_gather_single(whole, own, group, async_op=True)
            return dist.all_gather(shares, own, group, async_op=True)

        return self._start(Exchange(x, output, moved, moved, launch))

    def start_grouped_all_gather(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start gathering the rows of several tensors in one call. All ranks must pass the same shapes."""
        inputs = [x.contiguous() for x in tensors]
        outputs = [x.new_empty(self.size * len(x), *x.shape[1:]) for x in inputs]
        moved = sum(x.nbytes for x in inputs) * (self.size - 1)

        def launch(group: dist.ProcessGroup) -> dist.Work:
            gather = getattr(group, "all_gather_single_coalesced", group.allgather_into_tensor_coalesced)  # renamed too
            return gather(list(map(as_bytes, outputs)), list(map(as_bytes, inputs)))

        first, *riders = zip(inputs, outputs, strict=True)
        wait = self._start(Exchange(*first, moved, moved, launch, riders))
        return lambda: [wait(), *outputs[1:]]

    def all_to_all(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Pending:
        """Start an all-to-all, whose result is the received elements.

        `sent` and `received` count the elements for each rank. Both `flat` and the result are in the order of the
        ranks.
        """
        output = flat.new_empty(sum(received))
        sent_bytes = flat.nbytes - sent[self.rank] * flat.itemsize
        received_bytes = output.nbytes - received[self.rank] * flat.itemsize

        def launch(group: dist.ProcessGroup) -> dist.Work:
            return dist.all_to_all_single(output, flat, list(received), list(sent), group, async_op=True)

        return self._start(Exchange(flat, output, sent_bytes, received_bytes, launch))

    def start_broadcast(self, x: Tensor, source: int) -> Pending:
        """Start overwriting `x`, which must be contiguous, with that of rank `source`."""

        def launch(group: dist.ProcessGroup) -> dist.Work:
            return dist.broadcast(as_bytes(x), group=group, group_src=source, async_op=True)

        if self.rank == source:
            return self._start(Exchange(x, x, x.nbytes, 0, launch))
        return self._start(Exchange(None, x, 0, x.nbytes, launch))

    def send(self, x: Tensor, target: int) -> Pending:
        """Start sending `x` to rank `target`, which must `receive` its messages in the order of their sending."""
        x = x.contiguous()
        return self._start(Exchange(x, x, x.nbytes, 0, lambda group: _point_to_point(dist.isend, x, target, group)))

    def receive(self, output: Tensor, source: int) -> Pending:
        """Start filling `output`, which must be contiguous, with what rank `source` sends."""

        def launch(group: dist.ProcessGroup) -> dist.Work:
            return _point_to_point(dist.irecv, output, source, group)

        return self._start(Exchange(None, output, 0, output.nbytes, launch))

    def _all_reduce_bytes(self, x: Tensor) -> float:
        return 2 * x.nbytes * (self.size - 1) / self.size

    def _count(self, sent_bytes: float) -> None:
        self._traffic.calls += 1
        self._traffic.bytes += sent_bytes

    def _start(self, exchange: Exchange) -> Pending:
        self._count(exchange.sent_bytes)
        return self._transport(exchange)

    def _transport(self, exchange: Exchange) -> Pending:
        """Fill the output with stand-ins of an ordinary size. Zeros would send all tokens to the same experts."""
        source, output = exchange.input, exchange.output
        self._fill_riders(exchange)
        if source is None or not source.numel():
            output.zero_()
            if output.is_floating_point() and output.itemsize > 1:
                output.normal_()
        elif source is not output:
            for part in output.view(-1).split(source.numel()):
                part.copy_(source.view(-1)[: len(part)])
        return lambda: output

    def _fill_riders(self, exchange: Exchange) -> None:
        for source, output in exchange.riders:
            output.view(self.size, *source.shape).copy_(source)


class TorchCommunicator(Communicator):
    """A communicator over a process group of torch.distributed."""

    def __init__(self, process_group: dist.ProcessGroup, traffic: Traffic, multiprocessors: int = 0) -> None:
        super().__init__(process_group.rank(), process_group.size(), traffic)
        self._process_group = process_group
        self._symmetric_buffer: Tensor | None = None
        self._multiprocessors = multiprocessors

    @property
    def multiprocessors(self) -> int:
        return self._multiprocessors

    def try_symmetric_memory(self, device: torch.device, on_all_ranks: Callable[[bool], bool]) -> str | None:
        """Make small all-reduces one kernel that reads the peers' memory. Return the reason if that is not possible.

        All ranks must call this, and either all of them switch or none does. They agree through `on_all_ranks` after
        each step, since one that went on alone would wait forever.
        """
        buffer, reason = None, None
        try:
            buffer = _symmetric_buffer(MAX_ONE_SHOT_BYTES, device)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        if not on_all_ranks(reason is None):
            return reason or "another rank cannot use it"
        assert buffer is not None
        try:
            _share(buffer, self._process_group)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        if not on_all_ranks(reason is None):
            return reason or "another rank cannot use it"
        self._symmetric_buffer = buffer
        return None

    def all_reduce(self, x: Tensor) -> Tensor:
        self._count(self._all_reduce_bytes(x))
        x = x.contiguous()
        buffer, count = self._symmetric_buffer, x.numel()
        if buffer is None or x.dtype != buffer.dtype or count > len(buffer):
            with waiting.FOR_PEERS:
                dist.all_reduce(x, group=self._process_group)  # on the current stream, which saves two events
            return x
        flat = x.flatten()
        if count % 8:  # the kernel moves 16 bytes at a time
            flat = F.pad(flat, (0, -count % 8))
        total = _one_shot_all_reduce(buffer[: len(flat)], flat, self._process_group)
        return total[:count].view_as(x)

    def _transport(self, exchange: Exchange) -> Pending:
        with waiting.FOR_PEERS:
            work = exchange.launch(self._process_group)

        def wait() -> Tensor:
            with waiting.FOR_PEERS:
                work.wait()
            return exchange.output

        return wait


def as_bytes(x: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor's bytes, which every backend can move whatever the dtype."""
    assert x.is_contiguous()
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def _point_to_point(operation: Callable[..., object], x: Tensor, peer: int, group: dist.ProcessGroup) -> dist.Work:
    """Start a send or a receive. As a batch of one, it uses the group's NCCL communicator and creates no other."""
    (work,) = dist.batch_isend_irecv([dist.P2POp(operation, as_bytes(x), group=group, group_peer=peer)])
    return work


def _symmetric_buffer(size: int, device: torch.device) -> Tensor:
    """Return `size` bytes of bfloat16 that ranks can map into each other's address space.

    Symmetric memory is a private API of torch. Raise RuntimeError if this version lacks any of it that is used here or
    in `_one_shot_all_reduce`, or if the hardware does not support it.
    """
    missing = f"torch {torch.__version__} has no symmetric memory that Diptych can use"
    try:
        from torch.distributed import _symmetric_memory as symmetric
    except ImportError as error:
        raise RuntimeError(missing) from error
    required = [(symmetric, "empty"), (symmetric, "rendezvous"), (torch.ops.symm_mem, "one_shot_all_reduce_copy")]
    if not all(hasattr(owner, name) for owner, name in required):
        raise RuntimeError(missing)
    return symmetric.empty(size // 2, dtype=torch.bfloat16, device=device)


def _share(buffer: Tensor, process_group: dist.ProcessGroup) -> None:
    """Map each rank's `_symmetric_buffer` into the other ranks of its group."""
    from torch.distributed import _symmetric_memory as symmetric

    with waiting.FOR_PEERS:
        symmetric.rendezvous(buffer, process_group)


def _one_shot_all_reduce(buffer: Tensor, x: Tensor, process_group: dist.ProcessGroup) -> Tensor:
    """Return the sum of `x` over the group, exchanged through `buffer`, which comes from `_symmetric_buffer`."""
    return torch.ops.symm_mem.one_shot_all_reduce_copy(buffer, x, "sum", process_group.group_name)
