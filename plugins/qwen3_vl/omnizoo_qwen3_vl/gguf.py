"""What llama.cpp's converter does to the tensors."""

from collections.abc import Sequence

from omnizoo.plugin import DecoderSpec, GgufMapping, GgufTensor, gguf_blocks, gguf_decoder
from omnizoo_qwen3_vl.encoder import BLOCK_NAMES

_TOWER = [
    *gguf_blocks("model.visual.blocks", BLOCK_NAMES),
    GgufTensor("model.visual.patch_embed.proj.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1"), stack_axis=2),
    GgufTensor("model.visual.patch_embed.proj.bias", "v.patch_embd.bias"),
    *GgufTensor.under("model.visual", "v", {"pos_embed": "position_embd", "merger.norm": "post_ln"}),
    *GgufTensor.under("model.visual.merger", "mm", {"linear_fc1": "0", "linear_fc2": "2"}),
]
_MERGER = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}


def gguf_mapping(decoder: DecoderSpec, tapped_layers: Sequence[int]) -> GgufMapping:
    tensors = [*gguf_decoder(decoder), *_TOWER]
    for index, layer in enumerate(tapped_layers):
        tensors += GgufTensor.under(f"model.visual.deepstack_merger_list.{index}", f"v.deepstack.{layer}", _MERGER)
    return GgufMapping(architectures=("qwen3vl", "qwen3vlmoe"), tensors=tensors)
