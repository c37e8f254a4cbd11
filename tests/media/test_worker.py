import os
import subprocess
import sys
import time

import pytest

from omnizoo import InputError
from omnizoo.media.decoders.worker import run_in_worker


@pytest.mark.parametrize(
    ("call", "seconds", "message"), [((time.sleep, 600), 0.1, "max_decode_seconds"), ((os._exit, 3), 60, "crashed")]
)
def test_a_hang_or_a_crash_costs_only_its_call(call, seconds, message):
    with pytest.raises(InputError, match=message):
        run_in_worker(*call, seconds=seconds)
    assert run_in_worker(os.getpid, seconds=60) == run_in_worker(os.getpid, seconds=60) != os.getpid()


def test_a_worker_does_not_load_torch():
    assert not run_in_worker(eval, "'torch' in __import__('sys').modules", seconds=60)


UNGUARDED = """
import multiprocessing, os
from omnizoo.media.decoders.worker import run_in_worker

def report():
    print(run_in_worker(os.getpid, seconds=60), flush=True)

report()
child = multiprocessing.get_context("fork").Process(target=report, daemon=True)
child.start()
child.join()
report()
"""


def test_a_script_needs_no_guard_and_its_daemonic_child_gets_a_worker_of_its_own(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    before, in_child, after = subprocess.check_output([sys.executable, script], timeout=60).split()
    assert before == after != in_child


def test_importing_the_engine_needs_nothing_that_only_posix_has():
    """PyTorch and the standard library come first, since they choose their imports by the system's name."""
    code = """
import sys, asyncio, subprocess, torch
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
from omnizoo import LLM, AsyncLLM
"""
    subprocess.run([sys.executable, "-c", code], check=True)
