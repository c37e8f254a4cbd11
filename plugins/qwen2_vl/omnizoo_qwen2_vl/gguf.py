"""What llama.cpp's converter does to the tensors."""

from omnizoo.layers import BlockNames
from omnizoo.plugin import DecoderSpec, GgufMapping, GgufTensor, gguf_blocks, gguf_decoder


def gguf_mapping(decoder: DecoderSpec, block: BlockNames) -> GgufMapping:
    tensors = [
        *gguf_decoder(decoder),
        *gguf_blocks("visual.blocks", block),
        GgufTensor("visual.patch_embed.proj.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1"), stack_axis=2),
        GgufTensor("visual.merger.ln_q", "v.post_ln"),
        GgufTensor("visual.merger.mlp.{}", "mm.{}"),
    ]
    return GgufMapping(architectures=("qwen2vl",), tensors=tensors)
