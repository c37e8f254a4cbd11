"""`--ray` and `--replicas`: joining or starting Ray, and dividing its machines among the replicas."""

import argparse
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omnizoo.engine_args import EngineArgs
from omnizoo.types import InputError

_LOCAL = "local"
_LOCAL_OBJECT_STORE_BYTES = 1 << 30  # only requests and answers pass through it; the default is 30% of memory


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many machines")
    group.add_argument(
        "--ray",
        nargs="?",
        const=_LOCAL,
        metavar="ADDRESS",
        help="Run on the Ray cluster at HOST:PORT, or auto. Without an address, on a private one on this machine.",
    )
    group.add_argument("--replicas", type=int, metavar="N", help="Copies of the engine, with --ray. Default: 1.")


def check_flags(arguments: argparse.Namespace) -> None:
    if arguments.ray is None:
        if arguments.replicas is not None:
            raise InputError("--replicas goes with --ray. Add that, or leave this out.")
        return
    if arguments.replicas is not None and arguments.replicas < 1:
        raise InputError("--replicas must be at least 1.")
    if arguments.ray not in (_LOCAL, "auto") and (":" not in arguments.ray or "://" in arguments.ray):
        raise InputError(
            f"--ray takes HOST:PORT or auto, not {arguments.ray!r}. Name the model before --ray, "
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
    def keywords(self) -> dict[str, Any]:
        """For `answer_on_ray` and `replicated_app`."""
        return {
            "at_once": 2 * self.args.max_num_seqs,
            "count": self.count,
            "resources": {"num_cpus": self.cpus, "num_gpus": self.gpus},
            "take_share": self.take_share,
        }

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
def connect(arguments: argparse.Namespace, args: EngineArgs) -> Iterator[Replicas]:
    """Leaving it ends a private instance, and only disconnects from any other."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if arguments.ray == _LOCAL:
        # Despite its name it holds on Linux too. Without it, Ray replaces 127.0.0.1 by the machine's outward address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    try:
        if arguments.ray == _LOCAL:
            _start_private_instance()
        else:
            try:
                ray.init(arguments.ray, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Cannot join Ray at {arguments.ray}: {error}") from None
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield Replicas.fit(args, arguments.replicas or 1, machines)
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
            _LOCAL,
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=_LOCAL_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
    finally:
        services.start_api_server = start_dashboard
