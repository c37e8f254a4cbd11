"""The one way in which pieces reach an encoder."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from omnizoo.kernels import Kernels
from omnizoo.plugin import Encoder, Piece
from omnizoo.types import EngineError


def encode_pieces(encoder: Encoder, pieces: Sequence[Piece], kernels: Kernels) -> list[Tensor]:
    placed = [replace(piece, values=piece.values.to(kernels.device, kernels.dtype)) for piece in pieces]
    if len(outputs := list(encoder.encode(placed))) != len(pieces):
        raise EngineError(f"the plugin's encode() gives {len(outputs)} outputs for {len(pieces)} pieces.")
    return outputs
