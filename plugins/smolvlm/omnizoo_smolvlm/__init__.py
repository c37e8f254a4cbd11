"""SmolVLM and Idefics3: square tiles through SigLIP, into a Llama decoder."""

from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    Family,
    PluginInfo,
    PromptFormat,
    hookimpl,
)
from omnizoo_smolvlm.encoder import TileSpec
from omnizoo_smolvlm.images import TiledImages

# transformers leaves these out of a saved config.
_LLAMA_DEFAULTS = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 0), models=("SmolVLM", "Idefics3"))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type != "idefics3":
        return None
    config = checkpoint.config
    text = _LLAMA_DEFAULTS | config["text_config"]
    if text["model_type"] != "llama":
        raise CheckpointError(f"SmolVLM is served with a Llama decoder, but this one is {text['model_type']!r}.")
    decoder = DecoderSpec.from_config(
        text,
        names=DecoderNames.under("model.text_model", head="lm_head"),
        tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    )
    tile = TileSpec.from_config(config, decoder.hidden_size)
    return Family(
        name="SmolVLM",
        decoder=decoder,
        modalities=[TiledImages(tile, checkpoint.processor_config("image_processor"))],
        prompt_format=PromptFormat(checkpoint),
        stop_tokens=("<end_of_utterance>",),
    )
