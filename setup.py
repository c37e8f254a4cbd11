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
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DOMNIZOO_AVX512"]
VNNI_FLAGS = [*AVX512_FLAGS, "-mavx512vnni", "-DOMNIZOO_VNNI"]
DOTPROD_FLAGS = ["-DOMNIZOO_NEON", "-DOMNIZOO_DOTPROD"]


def instruction_sets(machine: str) -> dict[str, list[str]]:
    """The compiler flags of each instruction set of an architecture."""
    if machine in ("x86_64", "amd64"):
        return {
            "portable": [],
            "avx2": [*AVX2_FLAGS, "-DOMNIZOO_AVX2"],
            "avx_vnni": [*AVX2_FLAGS, "-DOMNIZOO_AVX2", "-DOMNIZOO_VNNI"],
            "avx512": AVX512_FLAGS,
            "avx512_vnni": VNNI_FLAGS,
            "avx512_bf16": [*VNNI_FLAGS, "-mavx512bf16", "-DOMNIZOO_BF16"],
        }
    if machine in ("aarch64", "arm64"):
        return {
            "portable": [],
            "neon": ["-DOMNIZOO_NEON"],
            "neon_dotprod": ["-march=armv8.2-a+dotprod", *DOTPROD_FLAGS],
            "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm", *DOTPROD_FLAGS, "-DOMNIZOO_I8MM"],
        }
    return {"portable": []}


def kernel_library(instruction_set: str, flags: list[str]) -> Extension:
    return Extension(
        f"omnizoo.kernels.cpu.{instruction_set}",
        sources=[(SOURCES / "library.cpp").as_posix()],
        depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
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
        self.parallel = (os.cpu_count() or 1) + 1  # so that on few cores the last library does not compile alone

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


# The Makefile compiles the kernels in a step of their own, and has pip skip them.
wanted = {} if os.environ.get("OMNIZOO_SKIP_KERNELS") == "1" else instruction_sets(platform.machine().lower())

setup(
    ext_modules=[kernel_library(name, flags) for name, flags in wanted.items()],
    cmdclass={"build_ext": BuildKernels},
)
