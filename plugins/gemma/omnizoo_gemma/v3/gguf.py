"""What llama.cpp's converter does to the tensors."""

from omnizoo.layers import BlockNames
from omnizoo.plugin import DecoderSpec, GgufMapping, GgufTensor, gguf_blocks, gguf_decoder
from omnizoo_gemma.v3.encoder import PROJECTOR, TOWER

_TOWER = {
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "post_layernorm": "post_ln",
}


def gguf_mapping(decoder: DecoderSpec) -> GgufMapping:
    tensors = [
        *gguf_decoder(decoder, norm_shift=1),
        GgufTensor(decoder.names.embedding, "token_embd", num_rows=decoder.vocab_size),
        *GgufTensor.under(TOWER, "v", _TOWER),
        *gguf_blocks(f"{TOWER}.encoder.layers", BlockNames()),
        GgufTensor(f"{PROJECTOR}.mm_soft_emb_norm", "mm.soft_emb_norm", undo=lambda weight: weight - 1),
        GgufTensor(f"{PROJECTOR}.mm_input_projection_weight", "mm.input_projection.weight"),
    ]
    return GgufMapping(architectures=("gemma3",), tensors=tensors)
