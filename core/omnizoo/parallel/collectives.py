"""Sums and gathers among the ranks, in a process group that torch.distributed's global state knows nothing of."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store

_PATIENCE = timedelta(minutes=10)


class PeerError(RuntimeError):
    """A collective broke off because another rank left it. That rank knows the cause."""


class Collectives:
    def __init__(self, folder: str, rank: int, size: int, device: torch.device) -> None:
        self._folder, self._rank, self._size, self._device = folder, rank, size, device
        self._group: Any = None
        self._num_meetings = 0

    def join(self) -> None:
        """Meet the other ranks through a file, in a new group. All ranks call this at once."""
        self._num_meetings += 1
        store = FileStore(os.path.join(self._folder, str(self._num_meetings)), self._size)
        store.set_timeout(_PATIENCE)
        self._group = (_gloo if self._device.type == "cpu" else _nccl)(store, self._rank, self._size)
        self.sum_(torch.zeros(1, device=self._device))  # NCCL connects on first use

    def interrupt(self) -> None:
        """From any thread, end a wait on the GPU for a rank that will never come. Gloo notices that by itself."""
        if self._device.type != "cpu" and (group := self._group) is not None:
            group.abort()

    def leave(self) -> None:
        """Closing the group's sockets makes the collectives that other ranks wait in fail."""
        self.interrupt()
        self._group = None

    def sum_(self, x: Tensor) -> Tensor:
        if x.numel():
            self._run("allreduce", [x])
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """Each rank's tensor. All have one shape."""
        parts = [torch.empty_like(x) for _ in range(self._size)]
        if x.numel():
            self._run("allgather", [parts], [x])
        return parts

    def _run(self, operation: str, *arguments: object) -> None:
        try:
            # Held in no variable: a traceback would keep the group, and so its sockets, alive.
            getattr(self._group, operation)(*arguments).wait()
        except RuntimeError as error:
            raise PeerError(f"The ranks lost touch: {error}") from None


def _gloo(store: Store, rank: int, size: int) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()  # the only way to name an address without changing the environment
    options._devices = [backend.create_device(hostname="127.0.0.1")]
    options._timeout = _PATIENCE
    return backend(store, rank, size, options)


def _nccl(store: Store, rank: int, size: int) -> Any:
    os.environ["NCCL_SOCKET_IFNAME"] = "=" + next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # on an error, end the group but not the process
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = _PATIENCE
    return backend(store, rank, size, options)
