"""The driver's handle on an engine's process."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, Self

from benchmarks.calls import Call, Description, Timed
from benchmarks.entrants import Entrant

ROOT = Path(__file__).parent.parent
_PATIENCE_SECONDS = 600
OFFLINE_AND_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMNIZOO_LOG_LEVEL": "WARNING",
}


class BenchmarkError(Exception):
    pass


@cache
def isolation() -> list[str]:
    """What to put before a command to give it a network of loopback alone. Empty where the system allows none."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


class EngineProcess:
    def __init__(self, entrant: Entrant) -> None:
        self.entrant = entrant

    def __enter__(self) -> Self:
        entrant = self.entrant
        worker = [entrant.python, "-m", "benchmarks.worker", entrant.module, json.dumps(entrant.settings, default=str)]
        command = isolation() + worker
        self._log = tempfile.TemporaryFile()
        self.launch_time = time.time()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=ROOT,
            env=os.environ | OFFLINE_AND_QUIET | entrant.environment,
            start_new_session=True,  # so that whatever it starts ends with it
        )
        try:
            self.description = Description(**self._receive())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._log.closed:
            with suppress(BrokenPipeError), self._log, self._process, suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def run(self, call: Call) -> Timed:
        with suppress(BrokenPipeError):  # the missing reply explains it better
            print(json.dumps(asdict(call)), file=self._process.stdin, flush=True)
        timed = Timed(**self._receive())
        time.sleep(self.entrant.spin_seconds)
        if call.is_page:
            return timed
        most = call.num_prompt_tokens + (self.entrant.extra_image_tokens if call.images else 0)
        if timed.answer_lengths != [call.num_new_tokens] * len(call.prompts) or not all(
            call.num_prompt_tokens <= length <= most for length in timed.prompt_lengths
        ):
            raise BenchmarkError(
                f"It did other work: {timed.prompt_lengths} prompt and {timed.answer_lengths} new tokens, "
                f"not {call.num_prompt_tokens} and {call.num_new_tokens} for each of {len(call.prompts)} requests."
            )
        return timed

    def _receive(self) -> Any:
        if not select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0]:
            raise BenchmarkError(f"It gave no answer in {_PATIENCE_SECONDS} s.")
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").splitlines()[-15:]
        raise BenchmarkError("\n".join([f"It ended with status {status}.", *last_lines]))
