"""The driver's handle on an engine's process."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from benchmarks.calls import Call, Timed

_OFFLINE_AND_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OMNIZOO_LOG_LEVEL": "WARNING",
}


class BenchmarkError(Exception):
    pass


class EngineProcess:
    def __init__(self, name: str, model_folder: str) -> None:
        self.name = name
        self.model_folder = model_folder

    def __enter__(self) -> Self:
        self.launch_time = time.time()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", self.name, self.model_folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | _OFFLINE_AND_QUIET,
        )
        try:
            self.description: str = self._receive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def run(self, call: Call) -> Timed:
        print(json.dumps(asdict(call)), file=self._process.stdin, flush=True)
        timed = Timed(**self._receive())
        counts = list(zip(timed.prompt_lengths, timed.answer_lengths, strict=True))
        expected = [(call.num_prompt_tokens, call.num_new_tokens)] * len(call.prompts)
        if counts != expected:
            raise BenchmarkError(f"{self.name} did other work: prompt and new tokens were {counts}, not {expected}.")
        return timed

    def _receive(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise BenchmarkError(f"{self.name} ended with status {self._process.wait()}.")
