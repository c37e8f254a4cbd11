"""What llama.cpp's converter does to the tensors."""

from omnizoo.layers import BlockNames
from omnizoo.plugin import DecoderSpec, GgufMapping, GgufTensor, gguf_blocks, gguf_decoder

_TOWER = {
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "post_layernorm": "post_ln",
}


def gguf_mapping(decoder: DecoderSpec) -> GgufMapping:
    tensors = [
        *gguf_decoder(decoder, pairs_rotary_rows=True),
        *GgufTensor.under("model.vision_model", "v", _TOWER),
        *gguf_blocks("model.vision_model.encoder.layers", BlockNames()),
        GgufTensor("model.connector.modality_projection.proj", "mm.model.fc"),
    ]
    return GgufMapping(architectures=("llama",), tensors=tensors, unused=("rope_freqs.weight",))
