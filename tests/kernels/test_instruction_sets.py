import pytest
import torch

from omnizoo.kernels.cpu import CpuKernels, available_instruction_sets, native


def test_the_native_kernels_were_built():
    assert "portable" in available_instruction_sets(), "install a C++ compiler, then run `pip install -e .` again"


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("OMNIZOO_CPU_ISA", raising=False)
    kernels = CpuKernels()
    assert kernels.instruction_set == available_instruction_sets()[0]
    assert (kernels.name, kernels.device, kernels.dtype) == ("cpu", torch.device("cpu"), torch.float32)


def test_the_environment_forces_an_instruction_set(monkeypatch):
    for name in available_instruction_sets():
        monkeypatch.setenv("OMNIZOO_CPU_ISA", name)
        assert CpuKernels().instruction_set == name


def test_an_unknown_or_unavailable_instruction_set_is_refused(monkeypatch):
    available = available_instruction_sets()
    for name in {"mmx", *native.INSTRUCTION_SETS} - set(available):
        monkeypatch.setenv("OMNIZOO_CPU_ISA", name)
        with pytest.raises(ValueError, match=f"{name}.*{', '.join(available)}"):
            CpuKernels()


def test_an_install_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("OMNIZOO_CPU_ISA", raising=False)
    monkeypatch.setattr(native, "__file__", str(tmp_path / "native.py"))
    assert available_instruction_sets() == []
    with pytest.raises(RuntimeError, match="not built"):
        CpuKernels()
