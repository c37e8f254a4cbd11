"""The engine computes on a thread of its own, where native kernels and PyTorch's operations alternate."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .helpers import random_weight

counts_threads = pytest.mark.skipif(sys.platform != "linux", reason="threads are listed through /proc")


def threads():
    return set(os.listdir("/proc/self/task"))


def on_new_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


@pytest.fixture
def compute(kernels, set_num_threads):
    set_num_threads(3)
    matrix, x = kernels.pack(random_weight(512, 256)), torch.randn(200, 256)
    return lambda: kernels.linear(x * 2, matrix).relu_()


def test_another_thread_gets_the_same_result(compute):
    assert torch.equal(on_new_thread(compute), compute())


@counts_threads
def test_kernels_and_pytorch_share_one_team(compute):
    def job():
        before = threads()
        compute()
        return threads() - before

    assert len(on_new_thread(job)) == 2


@counts_threads
def test_released_helpers_end_and_return(kernels, compute):
    def job():
        before = threads()
        expected = compute()
        helpers = threads() - before
        assert helpers
        kernels.release_threads()
        deadline = time.monotonic() + 10
        while helpers & threads() and time.monotonic() < deadline:
            time.sleep(0.001)
        assert not helpers & threads()
        assert torch.equal(compute(), expected)

    on_new_thread(job)
