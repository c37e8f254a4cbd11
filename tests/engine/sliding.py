"""A family whose config gives each layer its mask. Each line of a picture is a span, with a token for each pixel."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from omnizoo.layers import Linear
from omnizoo.plugin import (
    Attention,
    AttentionRule,
    DecoderSpec,
    Encoder,
    Family,
    ImageModality,
    ImageSize,
    Layout,
    Options,
    Piece,
    PluginInfo,
    PromptFormat,
    Rows,
    hookimpl,
)

USUAL = ImageSize(width=64, height=2)


@dataclass(frozen=True, kw_only=True)
class Lines(Layout):
    width: int


class Colours(Encoder):
    def __init__(self, weights):
        self.project = Linear(weights / "colours", 3, 32, bias=False)

    def encode(self, pieces):
        return [self.project(piece.values) for piece in pieces]


class Pictures(ImageModality):
    placeholder, options, encoder = "<image>", Options(), Colours

    def layout(self, size, options, budget):
        return Lines(num_rows=size.width * size.height, piece_costs=(size.width,) * size.height, width=size.width)

    def replace(self, layout, index):
        return [Rows(count=layout.width, token="<image>", sees_ahead=True) for _ in layout.piece_costs]

    def preprocess(self, item, layout):
        return [Piece(values=line) for line in torch.tensor(np.array(item) / 255, dtype=torch.float32)]

    def dummy(self, limit, options):
        return [ImageSize(width=limit.width or USUAL.width, height=limit.height or USUAL.height)]


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 1))


@hookimpl
def omnizoo_family(checkpoint):
    if not (masks := checkpoint.config.get("masks")):
        return None
    spec = DecoderSpec.from_config(checkpoint.config, hybrid=True, qk_norm=True, norm_offset=1.0, output_gate=True)
    layers = tuple(
        (replace(mixer, rule=AttentionRule(**mask)) if isinstance(mixer, Attention) else mixer, mlp)
        for (mixer, mlp), mask in zip(spec.layers, masks, strict=True)
    )
    decoder, form = replace(spec, layers=layers), PromptFormat(checkpoint)
    return Family(name="Sliding", decoder=decoder, modalities=[Pictures()], prompt_format=form)
