"""`--ray` and `--replicas`: joining or starting Ray, and dividing its machines among the replicas."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from omnizoo.engine_args import EngineArgs, Unset
from omnizoo.types import InputError

LOCAL = "local"
_SEQUENCES_ON_A_GPU = 256  # only a replica knows its card, and many more would leave others without work
_LOCAL_OBJECT_STORE_BYTES = 1 << 30  # only requests and answers pass through it; the default is 30% of memory


def check_flags(address: str | None, count: int | None) -> None:
    if address is None:
        if count is not None:
            raise InputError("--replicas goes with --ray. Add that, or leave this out.")
        return
    if count is not None and count < 1:
        raise InputError("--replicas must be at least 1.")
    if address not in (LOCAL, "auto") and (":" not in address or "://" in address):
        raise InputError(
            f"--ray takes HOST:PORT or auto, not {address!r}. Name the model before --ray, "
            "and run the command on one of the cluster's machines."
        )
    if not find_spec("ray"):
        raise InputError("--ray needs more packages. In a clone of omnizoo: pip install '.[ray]'")


@dataclass(frozen=True, kw_only=True)
class Replicas:
    """How many there are, and what Ray reserves for each."""

    args: EngineArgs
    count: int
    cpus: int
    gpus: int
    folder: str
    """Against which the command's relative paths are meant."""

    @classmethod
    def fit(cls, args: EngineArgs, count: int, machines: Sequence[Mapping[str, float]]) -> "Replicas":
        """With as many CPUs each as leave room for all, which also spreads them over the machines."""
        if ":" in args.device:
            raise InputError(f"Ray chooses each replica's GPUs, so --device cannot be {args.device}. Pass cuda or cpu.")
        total_cpus, total_gpus = (int(sum(machine.get(name, 0) for machine in machines)) for name in ("CPU", "GPU"))
        gpus = args.tensor_parallel_size if args.device == "cuda" or (args.device == "auto" and total_gpus) else 0
        for cpus in range(total_cpus // count, 0, -1):
            replicas = cls(args=args, count=count, cpus=cpus, gpus=gpus, folder=os.getcwd())
            if sum(map(replicas.places_on, machines)) >= count:
                return replicas
        raise InputError(
            f"The cluster has {total_cpus} CPUs and {total_gpus} GPUs, which do not hold {count} replicas that each "
            f"need a CPU and {gpus} GPUs of one machine. Lower --replicas, or add machines."
        )

    @property
    def max_requests(self) -> int:
        """Of each: twice what can run, so that the next are ready when a place falls free."""
        is_open = self.gpus and isinstance(self.args.max_num_seqs, Unset)
        return 2 * (_SEQUENCES_ON_A_GPU if is_open else self.args.max_num_seqs)

    def places_on(self, machine: Mapping[str, float]) -> int:
        by_gpus = int(machine.get("GPU", 0)) // self.gpus if self.gpus else self.count
        return min(int(machine.get("CPU", 0)) // self.cpus, by_gpus, self.count)

    def take_share(self) -> EngineArgs:
        """Run in a replica: keeps it to its part of the machine's cores, and gives options with its part of memory."""
        import ray
        import torch

        from omnizoo.startup.machine import usable_bytes
        from omnizoo.startup.threads import thread_count

        with suppress(OSError):
            os.chdir(self.folder)
        here = ray.get_runtime_context().get_node_id()
        machine = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        places, threads = self.places_on(machine), min(torch.get_num_threads(), self.cpus)
        if hasattr(os, "sched_getaffinity"):  # Ray counts a core's two hardware threads as two CPUs
            allowed = os.sched_getaffinity(0)
            threads = min(threads, max(thread_count(len(allowed), allowed, Path("/")) // places, 1))
        torch.set_num_threads(threads)
        if self.gpus:
            return replace(self.args, device="cuda")
        # Of what was free when Ray started, since what is free now depends on which neighbours have loaded.
        utilization = self.args.gpu_memory_utilization
        share = min(machine["memory"] * utilization / places, usable_bytes(torch.device("cpu"), utilization))
        return replace(self.args, device="cpu", memory=self.args.memory or share)


@contextmanager
def connect(address: str, count: int | None, args: EngineArgs) -> Iterator[Replicas]:
    """Leaving it ends a private instance, and only disconnects from any other."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        # Despite its name it holds on Linux too. Without it, Ray replaces 127.0.0.1 by the machine's outward address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    try:
        if address == LOCAL:
            _start_private_instance()
        else:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Cannot join Ray at {address}: {error}") from None
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield Replicas.fit(args, count or 1, machines)
    finally:
        ray.shutdown()


def _start_private_instance() -> None:
    import ray
    from ray._private import services

    # With the dashboard and usage reports both off, Ray still starts their process, which then asks the clouds'
    # metadata addresses where it runs. No setting prevents that.
    start_dashboard, services.start_api_server = services.start_api_server, lambda *_, **__: ("", None)
    try:
        ray.init(
            LOCAL,
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=_LOCAL_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
    finally:
        services.start_api_server = start_dashboard
