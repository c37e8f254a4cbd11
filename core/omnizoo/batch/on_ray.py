"""Jobs into results, by replicas of the engine on Ray Data. Importing this imports Ray.

A row of the dataset is a bundle of jobs, and becomes one row with all their results. Ray delivers a task's row once,
however often the task is run, so a killed replica neither loses nor doubles any.
"""

import asyncio
import itertools
import logging
import os
import pickle
import tempfile
import threading
import warnings
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from omnizoo.batch.records import Assignment, Job, Result
from omnizoo.cluster import Replicas
from omnizoo.log import logger
from omnizoo.types import CheckpointError, EngineError, InputError

_BUNDLES_AT_ONCE = 8
_MOST_RETRIES = 5  # an input that kills every replica must not go round for ever


async def run_on_ray(
    jobs: Iterable[Job], sampling: dict[str, Any], assignment: Assignment, replicas: Replicas
) -> AsyncGenerator[Result, None]:
    """Results as they finish."""
    _configure()
    # A dataset cannot draw on an iterator in this process, so the jobs wait on disk for a task on this machine.
    with tempfile.NamedTemporaryFile(prefix="omnizoo-jobs-") as spool:
        waiting, size = iter(jobs), max(replicas.max_requests // _BUNDLES_AT_ONCE, 1)
        while bundle := list(itertools.islice(waiting, size)):
            pickle.dump(pickle.dumps(bundle), spool)
        spool.flush()
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        pool = ray.data.ActorPoolStrategy(
            size=replicas.count,
            max_concurrent_calls_per_actor=replicas.max_requests // size,
            max_tasks_in_flight_per_actor=replicas.max_requests // size,
            enable_true_multi_threading=True,
        )
        dataset = (
            ray.data.from_items([{"path": spool.name}])
            .flat_map(_read_spool, num_cpus=0, label_selector=here)
            .map(
                _Replica,
                fn_constructor_args=(replicas, sampling, assignment),
                compute=pool,
                max_task_retries=_MOST_RETRIES,
                num_cpus=replicas.cpus,
                num_gpus=replicas.gpus,
            )
        )
        try:
            blocks: Any = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            for block in blocks:
                for outcome in map(pickle.loads, block["outcome"].to_pylist()):
                    if isinstance(outcome, Exception):
                        raise outcome
                    for result in outcome:
                        yield result
                await asyncio.sleep(0)  # where Ctrl-C takes effect
        except RayError as error:
            raise EngineError(f"Ray gave up on the job: {error}\nRun the same command to carry on.") from None


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.target_max_block_size = 1  # in bytes: each bundle is a task of its own, and is passed on at once
    context.enable_progress_bars = context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # the only way to bound the retries
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _read_spool(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with open(row["path"], "rb") as spool:
        while spool.peek(1):
            yield {"jobs": pickle.load(spool)}


class _Replica:
    def __init__(self, replicas: Replicas, sampling: dict[str, Any], assignment: Assignment) -> None:
        from omnizoo.batch.runner import BatchRunner
        from omnizoo.frontend import Frontend

        self._refusal: Exception | None = None
        try:
            self._runner = BatchRunner(Frontend(replicas.take_share()), sampling, assignment)
        except (InputError, CheckpointError) as error:  # raised here, it would reach the user inside Ray's traceback
            self._refusal = error
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="omnizoo-answering", daemon=True).start()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        work = self._answer(pickle.loads(row["jobs"]))
        return {"outcome": pickle.dumps(asyncio.run_coroutine_threadsafe(work, self._loop).result())}

    async def _answer(self, jobs: list[Job]) -> list[Result] | Exception:
        try:
            return self._refusal or [result async for result in self._runner.run(jobs, len(jobs))]
        except EngineError as error:
            logger.error("%s Ray will start this replica again.", error)
            os._exit(1)
