"""How many threads to compute with. They wait for each other, so one too many slows all of them."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import torch

_USERS_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@cache
def settle_thread_count() -> None:
    """Lower PyTorch's default to what this process may use. Once, so that a later choice of the user's stands."""
    if hasattr(os, "sched_getaffinity") and not any(map(os.environ.get, _USERS_SETTINGS)):
        current = torch.get_num_threads()
        if (count := thread_count(current, os.sched_getaffinity(0), Path("/"))) != current:
            torch.set_num_threads(count)


def thread_count(current: int, allowed_cpus: set[int], root: Path) -> int:
    """One for each allowed core, within the cgroup's quota. A count that PyTorch would not pick is the user's."""
    folder = root / "sys/devices/system/cpu"
    all_cpus = [int(path.name[3:]) for path in folder.glob("cpu[0-9]*")]
    cores = _count_cores(folder, allowed_cpus)
    if current not in (cores, len(allowed_cpus), _count_cores(folder, all_cpus)):
        return current
    return min(current, cores, *_quotas(root))


def _count_cores(folder: Path, cpus: Iterable[int]) -> int:
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs, for this process's cgroup and each one above it, in both versions of the interface."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            figures = [word for file in files for word in _read(folder / file).split()]
            if len(figures) == 2 and figures[0].isdigit():
                yield max(round(int(figures[0]) / int(figures[1])), 1)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
