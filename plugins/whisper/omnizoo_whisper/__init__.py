"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to it and writes what is said."""

from omnizoo.plugin import Checkpoint, Family, PluginInfo, hookimpl
from omnizoo_whisper.decoder import decoder_spec
from omnizoo_whisper.prompts import WhisperFormat
from omnizoo_whisper.sounds import Sounds
from omnizoo_whisper.transcriber import WhisperTranscriber
from omnizoo_whisper.vocabulary import Vocabulary

_ENGLISH_VOCAB_SIZE = 51864
# Configs may leave out whatever equals transformers' default.
_DEFAULTS = {
    "vocab_size": 51865,
    "d_model": 384,
    "encoder_layers": 4,
    "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "decoder_layers": 4,
    "decoder_attention_heads": 6,
    "decoder_ffn_dim": 1536,
    "max_target_positions": 448,
    "activation_function": "gelu",
    "tie_word_embeddings": True,
}


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Whisper", "Distil-Whisper"))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type != "whisper":
        return None
    config = {**_DEFAULTS, **checkpoint.config}
    sounds, prompt_format = Sounds(checkpoint, config), WhisperFormat(checkpoint)
    generation = {
        "is_multilingual": config["vocab_size"] != _ENGLISH_VOCAB_SIZE,
        **(checkpoint.files.json("generation_config.json") or config),
    }
    words = Vocabulary(prompt_format.load_tokenizer)
    transcriber = WhisperTranscriber(words, generation, sounds.log_mel.max_samples, sounds.tower.num_positions)
    return Family(
        name="Whisper",
        decoder=decoder_spec(config),
        modalities=[sounds],
        prompt_format=prompt_format,
        transcription=transcriber,
        logit_rule=transcriber.suppression,
        aliases={"encoder.": "model.encoder.", "decoder.": "model.decoder."},
        runs_in_16_bits=True,
    )
