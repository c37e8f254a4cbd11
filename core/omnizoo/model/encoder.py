"""The one way in which pieces reach an encoder."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.kernels import Kernels
from omnizoo.plugin import Encoder, Piece
from omnizoo.types import EngineError

# PyTorch never unpins memory, and beside the encoding of a larger piece a wait for its copy is nothing.
_MOST_PINNED_BYTES = 32 << 20


def staged(piece: Piece, device: torch.device) -> Piece:
    """In pinned memory, which a GPU copies from without holding up the engine's thread. Call it on another."""
    values = piece.values
    if device.type == "cpu" or not values.is_cpu or values.nbytes > _MOST_PINNED_BYTES:
        return piece
    pinned = torch.empty(values.nbytes, dtype=torch.uint8, pin_memory=True)
    pinned.numpy()[:] = bytes_of(values)  # PyTorch would copy with a team of threads for each of the callers
    return replace(piece, values=pinned.view(values.dtype).view(values.shape))


def bytes_of(values: Tensor) -> NDArray[np.uint8]:
    return values.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def encode_pieces(encoder: Encoder, pieces: Sequence[Piece], kernels: Kernels) -> list[Tensor]:
    # The device converts them, which takes it less time than the host.
    placed = [replace(p, values=p.values.to(kernels.device, non_blocking=True).to(kernels.dtype)) for p in pieces]
    if len(outputs := list(encoder.encode(placed))) != len(pieces):
        raise EngineError(f"the plugin's encode() gives {len(outputs)} outputs for {len(pieces)} pieces.")
    return outputs
