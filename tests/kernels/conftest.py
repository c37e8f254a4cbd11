import pytest
import torch

from omnizoo.kernels.cpu import CpuKernels, available_instruction_sets
from omnizoo.kernels.reference import ReferenceKernels


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


# With nothing built, asking for "portable" makes every test fail, where an empty list would skip them.
@pytest.fixture(params=available_instruction_sets() or ["portable"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("OMNIZOO_CPU_ISA", request.param)
    return CpuKernels()


@pytest.fixture
def reference():
    return ReferenceKernels()


@pytest.fixture
def set_num_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
