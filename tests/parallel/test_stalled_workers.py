"""A worker that lives but does not answer holds up nobody for ever."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnizoo import EngineError
from omnizoo.parallel import workers
from parallel.test_tensor_parallel import FATAL, QWEN, answer, children, has_ended, probed
from serve.process import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")


def test_a_server_with_a_stopped_worker_turns_unhealthy_and_ends():
    flags = ("--tensor-parallel-size", 2, "--stall-seconds", 2, "--language-model-only", "--served-model-name", "m")
    with serving(QWEN.model, *flags) as (process, http):
        (worker,) = children(process.pid)
        assert http.get("/health").status_code == 200
        os.kill(int(worker), signal.SIGSTOP)
        reply = http.post("/v1/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": "Go"}]})
        assert reply.status_code >= 500
        assert http.get("/health").status_code == 503
        assert has_ended(worker)
        process.terminate()
        assert "stall_seconds=2" in process.communicate(timeout=60)[1]
        assert process.returncode == 0


def test_a_stopped_worker_is_given_up_long_before_stall_seconds_unless_it_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_STOPPED_SECONDS", 2)
    with probed(tmp_path, 2, language_model_only=True) as (llm, ranks):
        worker = int(ranks[1].name)
        for _ in range(5):  # as a limiter of CPU time does
            os.kill(worker, signal.SIGSTOP)
            time.sleep(0.6)
            os.kill(worker, signal.SIGCONT)
        assert answer(llm).finished
        os.kill(worker, signal.SIGSTOP)
        with pytest.raises(EngineError, match=r"worker of rank 1 .* stopped by a signal"):
            answer(llm)
        assert has_ended(worker)


def test_a_worker_that_hangs_over_an_adapter_stops_the_engine(tmp_path):
    with probed(tmp_path, 2, stall_seconds=2) as (llm, ranks):
        (ranks[1] / "hang").touch()
        with pytest.raises(EngineError, match="adapter within stall_seconds=2"):
            answer(llm, lora_request=QWEN.cases["lora"].lora_request)
        assert llm._front.errored and has_ended(ranks[1].name)


def test_shutting_down_does_not_wait_for_a_worker_that_hangs(tmp_path):
    with (
        ThreadPoolExecutor(2) as pool,
        probed(tmp_path, 2, language_model_only=True, stall_seconds=120) as (llm, ranks),
    ):
        (ranks[1] / "hang").touch()
        waiting = pool.submit(answer, llm, FATAL)
        while not (llm._front.model._team.workers.in_step or waiting.done()):
            time.sleep(0.01)
        pool.submit(llm.shutdown).result(60)
        with pytest.raises(EngineError, match="shut down"):
            waiting.result(60)
        assert has_ended(ranks[1].name)
