import gc
import os
import signal

import pytest
import torch

# A shell starts background jobs with Ctrl-C ignored. The tests of Ctrl-C, and their child processes, need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may touch the user's disk cache.
os.environ["OMNIZOO_CACHE_GIB"] = "0"

# Triton reads this when it is imported, which transformers may do while any test file is collected.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """An engine collects garbage as it shuts down, and would visit every library and collected test each time."""
    gc.collect()
    gc.freeze()
