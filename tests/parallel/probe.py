"""A back end that notes what each process does, and fails on demand. Workers import it as a registered plugin."""

import os
import threading
from pathlib import Path

from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.plugin import PluginInfo, hookimpl

FATAL_LENGTH = 37
"""A process that is told to, by a file, fails in the steps that hold a sequence of this length."""


class Probe(ReferenceKernels):
    def __init__(self):
        super().__init__()
        self.folder = Path(os.environ["PROBE_FOLDER"], str(os.getpid()))
        self.folder.mkdir()

    def pack(self, weight, quantization=None):
        if (self.folder / "hang").exists():
            threading.Event().wait()
        with (self.folder / "packed").open("a") as file:
            file.write(f"{weight.nbytes}\n")
        return super().pack(weight, quantization)

    def attention(self, *arguments):
        (self.folder / "encoded").touch()
        if (self.folder / "fail").exists():
            raise MemoryError("no room for the picture")
        return super().attention(*arguments)

    def paged_attention(self, queries, keys, values, batch, cache):
        if FATAL_LENGTH in batch.lengths:
            if (self.folder / "fail").exists():
                raise MemoryError("no room for the step")
            if (self.folder / "die").exists():
                os.kill(os.getpid(), 9)
            if (self.folder / "hang").exists():
                threading.Event().wait()
        return super().paged_attention(queries, keys, values, batch, cache)


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 0))


@hookimpl
def omnizoo_kernels(request):
    return Probe() if request.name == "probe" else None
