import os
import time

import pytest

from omnizoo import InputError
from omnizoo.media.worker import run_in_worker


@pytest.mark.parametrize(
    ("call", "seconds", "message"), [((time.sleep, 600), 0.1, "max_decode_seconds"), ((os._exit, 3), 60, "crashed")]
)
def test_a_hang_or_a_crash_costs_only_its_call(call, seconds, message):
    with pytest.raises(InputError, match=message):
        run_in_worker(*call, seconds=seconds)
    assert run_in_worker(os.getpid, seconds=60) == run_in_worker(os.getpid, seconds=60) != os.getpid()


def test_a_worker_does_not_load_torch():
    assert not run_in_worker(eval, "'torch' in __import__('sys').modules", seconds=60)
