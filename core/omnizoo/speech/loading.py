"""The weights of a family's speech, which are read long after the model's and checked as they are read."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from omnizoo.checkpoint import Shape, TensorFiles
from omnizoo.checkpoint.tensors import Weight
from omnizoo.kernels import Kernels
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.layers import Weights
from omnizoo.model.loading.formats import Formats
from omnizoo.model.loading.store import RandomTensors, StoredTensors, Tensors, WeightStore
from omnizoo.plugin import Speaker, Speech
from omnizoo.startup.config import EngineConfig
from omnizoo.types import CheckpointError

MakeSpeaker = Callable[[Tensor, float | None, int], Speaker]


class _CheckedTensors(StoredTensors):
    def read(self, name: str, shape: Shape) -> Weight:
        if not self.has(name):
            raise CheckpointError(f"The tensor {name} is missing. Use a checkpoint that has the speech weights.")
        tensor = super().read(name, shape)
        if tensor.shape != shape:
            raise CheckpointError(f"{name} is {list(tensor.shape)}, expected {list(shape)}. Check config.json.")
        return tensor


def load_speech(speech: Speech, config: EngineConfig, kernels: Kernels) -> MakeSpeaker:
    """Whole on this process's device, and never rounded."""
    checkpoint, dummy = config.checkpoint, config.blueprint.is_dummy
    opened: list[Tensors] = []

    def weights(tensors: Tensors, kernels: Kernels, dtype: torch.dtype | None) -> Weights:
        opened.append(tensors)
        return Weights(WeightStore(tensors, {}, kernels, Formats(config.family.decoder, dtype, None), whole))

    def open_file(name: str) -> tuple[Weights, Mapping[str, Shape]]:
        files = TensorFiles([] if dummy else [checkpoint.files.path(name)])
        exact = kernels if kernels.dtype == torch.float32 else ReferenceKernels(kernels.device)
        tensors = RandomTensors(torch.float32) if dummy else _CheckedTensors(files, {})
        return weights(tensors, exact, torch.float32), files.shapes

    whole, main = config.blueprint.shard(), config.blueprint.tensors
    if not dummy:  # opened anew, since another thread may be reading for an adapter
        main = _CheckedTensors(checkpoint.tensors.reopened(), config.family.aliases)
    try:
        return speech.load(weights(main, kernels, config.precision.matrices), open_file)
    finally:
        for tensors in opened:
            tensors.close()
