"""Builds the native CPU kernels, one library per instruction set. Everything else is in pyproject.toml."""

import copy
import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("core/omnizoo/kernels/cpu/csrc")

# With contraction off, only explicit multiply-adds are fused, so results do not depend on inlining.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def instruction_sets() -> dict[str, list[str]]:
    """The compiler flags of each instruction set of this architecture."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return {"portable": [], "avx2": AVX2_FLAGS, "avx512": AVX512_FLAGS}
    if machine in ("aarch64", "arm64"):
        return {"portable": [], "neon": []}
    return {"portable": []}


def kernel_library(instruction_set: str, flags: list[str]) -> Extension:
    return Extension(
        f"omnizoo.kernels.cpu.{instruction_set}",
        sources=[(SOURCES / "library.cpp").as_posix()],
        depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
        define_macros=[(f"OMNIZOO_{instruction_set.upper()}", None)],
        extra_compile_args=[*COMMON_FLAGS, *flags],
        extra_link_args=["-pthread"],
        language="c++",
        optional=True,
    )


def with_openmp(extension: Extension) -> Extension:
    extension = copy.deepcopy(extension)
    extension.extra_compile_args.append("-fopenmp")
    extension.extra_link_args.append("-fopenmp")
    return extension


class BuildKernels(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = True

    def get_ext_filename(self, fullname: str) -> str:
        # These are plain libraries for ctypes. The extra dot keeps tools from taking them for Python modules.
        return os.path.join(*fullname.split(".")) + ".kernels.so"

    def build_extension(self, extension: Extension) -> None:
        # All libraries come from one source, so each needs its own folder for the object file.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        # On macOS, a second OpenMP runtime beside PyTorch's aborts the process.
        if sys.platform != "darwin":
            try:
                return build_ext.build_extension(builder, with_openmp(extension))
            except CCompilerError:
                self.warn(f"building {extension.name} again, without OpenMP")
        return build_ext.build_extension(builder, extension)


setup(
    ext_modules=[kernel_library(name, flags) for name, flags in instruction_sets().items()],
    cmdclass={"build_ext": BuildKernels},
)
