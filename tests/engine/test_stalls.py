"""A step that never ends fails the engine and all who wait for it. One that is only long or suspended does not."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnizoo import EngineError

from .support import QWEN, about, ask, greedy, picture

SCRIPT = """
import sys, threading, time, torch
from omnizoo import LLM

def long(engine):
    started.set()
    end = time.monotonic() + 4
    while time.monotonic() < end:
        torch.ones(256, 256) @ torch.ones(256, 256)
    print("finished", flush=True)

def endless(engine):
    started.set()
    threading.Event().wait()

def suspended(engine):
    print("started", flush=True)
    sys.stdin.readline()
    time.sleep(0.5)
    started.set()

started = threading.Event()
llm = LLM(sys.argv[1], language_model_only=True, stall_seconds=float(sys.argv[3]))
llm._front.thread.post(globals()[sys.argv[2]])
started.wait()
print(llm._front.errored, flush=True)
"""


def script(work, stall_seconds):
    command = [sys.executable, "-c", SCRIPT, QWEN.model, work, str(stall_seconds)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def outcome(child, given=""):
    try:
        return child.communicate(given, timeout=120)[0].split(), child.returncode
    finally:
        child.kill()


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_an_encoder_that_never_returns_fails_all_who_wait(release, caplog):
    entered = threading.Event()
    with ThreadPoolExecutor(4) as pool, QWEN.llm(stall_seconds=2) as llm:
        front = llm._front
        encoder = front.model.base.encoders["image"]
        encode = encoder.encode

        def stuck_encode(pieces):
            entered.set()
            release.wait(120)
            return encode(pieces)

        encoder.encode = stuck_encode
        waiting = [pool.submit(ask, llm, about(picture(0)))]
        assert entered.wait(60)
        waiting += [pool.submit(ask, llm, "Go"), pool.submit(llm.encode, {"image": picture(1)}), front.metrics()]
        for future in waiting:
            with pytest.raises(EngineError, match="a step did not end within stall_seconds=2"):
                future.result(60)
        assert front.errored
        assert "stuck_encode" in caplog.text
        with pytest.raises(EngineError, match="stall_seconds"):
            ask(llm, "Go")
    thread = front.thread._thread
    assert thread.is_alive()
    release.set()
    thread.join(60)
    assert not thread.is_alive() and not hasattr(front.model, "decoder")


def test_a_posted_call_that_never_returns_fails(release):
    with QWEN.llm(stall_seconds=0.5) as llm, pytest.raises(EngineError, match="stall_seconds"):
        llm._front.thread.post(lambda engine: release.wait(120)).result(60)


def test_neither_idling_nor_much_short_work_is_a_stall():
    with QWEN.llm(stall_seconds=1) as llm:
        time.sleep(1.5)
        for future in [llm._front.thread.post(lambda engine: time.sleep(0.05)) for _ in range(30)]:
            future.result(60)
        assert len(ask(llm, "Go", greedy(4)).outputs[0].token_ids) == 4


def test_time_for_which_the_process_is_stopped_does_not_count():
    with script("suspended", 2) as child:
        assert child.stdout.readline() == "started\n"
        time.sleep(0.3)
        os.kill(child.pid, signal.SIGSTOP)
        time.sleep(3)
        os.kill(child.pid, signal.SIGCONT)
        assert outcome(child, "\n") == (["False"], 0)


@pytest.mark.parametrize(("work", "seconds", "printed"), [("long", 600, ["finished"]), ("endless", 3, [])])
def test_the_interpreter_exits_cleanly_during_a_step(work, seconds, printed):
    with script(work, seconds) as child:
        assert outcome(child) == (["False", *printed], 0)
