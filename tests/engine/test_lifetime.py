"""An engine gives its memory back when it is shut down or dropped, and says so when a fork has lost it."""

import asyncio
import gc
import subprocess
import sys
import time

import pytest
import torch

from omnizoo import AsyncLLM, EngineError, InputError
from omnizoo.watchdog import Watchdog

from .faulty import FAULTS, faulty_plugin
from .support import QWEN, about, ask, greedy, picture, truncated_jpeg

FORKING = """
import os, signal, sys
from omnizoo import LLM, EngineError, SamplingParams

def answer(llm):
    return llm.generate("Go", SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)[0].outputs[0].token_ids

llm = LLM(sys.argv[1])
before = answer(llm)
if os.fork() == 0:
    signal.alarm(30)
    try:
        answer(llm)
    except EngineError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0 and answer(llm) == before
"""


@pytest.fixture
def new_tensors():
    """Counts those made since, with the collector of cycles off."""

    def live():
        return [t for t in gc.get_objects() if type(t) is torch.Tensor and t.untyped_storage().nbytes() > 1024]

    gc.collect()
    gc.disable()
    before = {id(tensor): tensor for tensor in live()}
    yield lambda: [list(tensor.shape) for tensor in live() if id(tensor) not in before]
    gc.enable()


@pytest.mark.parametrize("ending", ["shutdown", "del"])
def test_weights_and_cache_go_at_once_even_after_failures(new_tensors, ending):
    with faulty_plugin() as name:
        llm = QWEN.llm(plugin=name, kernels="reference")
    prompts = [about(picture(0, width, 112)) for width in (112, *FAULTS)] + [about(truncated_jpeg()), ""]
    kept = llm.generate(prompts, greedy(), use_tqdm=False, on_error="return")
    for prompt in prompts[1:]:
        try:
            ask(llm, prompt)
        except (EngineError, InputError):
            continue
    assert new_tensors()
    if ending == "shutdown":
        llm.shutdown()
    else:
        del llm
    assert new_tensors() == [] and all(output.error for output in kept[1:])


def test_an_async_engine_frees_them_too(new_tensors):
    async def fail(llm):
        with pytest.raises(InputError):
            async for _ in llm.generate(about(truncated_jpeg()), greedy()):
                pass

    llm = AsyncLLM(QWEN.model, kernels="reference")
    asyncio.run(fail(llm))
    assert new_tensors()
    llm.shutdown()
    assert new_tensors() == []


def test_an_engine_that_was_shut_down_says_so():
    with QWEN.llm() as llm:
        pass
    for call in (lambda: ask(llm, "Go"), lambda: llm.encode({"image": picture(0)}), llm.session):
        with pytest.raises(EngineError, match="shut down"):
            call()


COLLECTED_ON_ITS_OWN_THREAD = """
import sys, time
from omnizoo import LLM
from omnizoo.model.model import Model

Model.close = lambda self: (time.sleep(1), print("freed"))
front = LLM(sys.argv[1])._front
front.thread.post(lambda engine: front._stop()).result()
"""


def test_the_exit_waits_for_an_engine_that_was_collected_on_its_own_thread():
    command = [sys.executable, "-c", COLLECTED_ON_ITS_OWN_THREAD, QWEN.model]
    assert "freed" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_shutdown_waits_for_the_caches_however_long_they_take_to_free(monkeypatch):
    """A process that exits meanwhile is aborted."""
    freed = []
    monkeypatch.setattr("omnizoo.engine.thread._GRACE_SECONDS", 0)
    watch = Watchdog._watch
    monkeypatch.setattr(Watchdog, "_watch", lambda *given: (watch(*given), time.sleep(0.3), freed.append(True)))
    QWEN.llm().shutdown()
    assert freed


def test_a_forked_child_is_told_and_its_parent_goes_on():
    child = subprocess.run([sys.executable, "-c", FORKING, QWEN.model], capture_output=True, text=True, check=True)
    assert "fork" in child.stdout and "spawn" in child.stdout
