"""The decoder, which is made of the core's blocks alone, and what else describes a checkpoint."""

from typing import Any

from omnizoo.plugin import Checkpoint, DecoderSpec, Family, require_values, usual_aliases
from omnizoo_gemma.common import FULL, SLIDING, decoder_names, text_config
from omnizoo_gemma.v3.chat import FoldingFormat
from omnizoo_gemma.v3.encoder import PROJECTOR, TOWER
from omnizoo_gemma.v3.gguf import gguf_mapping
from omnizoo_gemma.v3.images import Images

_NAMES = decoder_names("language_model.model", head="language_model.lm_head")
_DEFAULTS = {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def gemma3(checkpoint: Checkpoint) -> Family:
    sees = checkpoint.model_type == "gemma3"
    decoder = _decoder(text_config(checkpoint, _DEFAULTS), sees)
    return Family(
        name="Gemma 3",
        decoder=decoder,
        modalities=[Images(checkpoint, decoder.hidden_size)] if sees else [],
        prompt_format=FoldingFormat(checkpoint),
        stop_tokens=("<end_of_turn>",),
        aliases=usual_aliases(_NAMES, TOWER, PROJECTOR),
        unused_tensors=(f"{TOWER}.head.*",),
        overflows_float16=True,
        gguf=gguf_mapping(decoder),
    )


def _decoder(text: dict[str, Any], sees: bool) -> DecoderSpec:
    # The first makes a model for embedding. The second is a leftover of Gemma 2, which transformers does not apply.
    stated = {key: value for key, value in text.items() if value is not None}
    require_values(stated, "the text config", use_bidirectional_attention=False, attn_logit_softcapping=None)
    given = text.get("rope_parameters") or {}
    tables = {
        FULL: {"rope_theta": text["rope_theta"], **given.get(FULL, given)},
        SLIDING: {"rope_theta": text["rope_local_base_freq"], **given.get(SLIDING, {})},
    }
    return DecoderSpec.from_config(
        text | {"rope_parameters": tables},
        handles=("rope_local_base_freq",),
        names=_NAMES,
        norm_offset=1.0,
        qk_norm=True,
        embedding_scale=text["hidden_size"] ** 0.5,
        attention_scale=text["query_pre_attn_scalar"] ** -0.5,
        sees_ahead=sees,
    )
