"""generation_config.json: the keys that become sampling defaults, and those that would and cannot."""

from collections.abc import Mapping
from typing import Any

_DRAWING = ("temperature", "top_p", "top_k", "min_p")
_ADJUSTING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size")
# They change transformers' tokens unless they are empty, zero or these values.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("min_length", "min_new_tokens", "max_time", "stop_strings", "exponential_decay_length_penalty")),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "token_healing")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "force_words_ids")),
    **dict.fromkeys(("constraints", "encoder_no_repeat_ngram_size")),
}


def sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `SamplingParams`. Like transformers, they are greedy unless the file samples."""
    values = {key: config[key] for key in (*_DRAWING, *_ADJUSTING) if config.get(key) is not None}
    if not config.get("do_sample", bool(values.keys() & _DRAWING)):
        values["temperature"] = 0
    if config.get("max_new_tokens"):
        values["max_tokens"] = config["max_new_tokens"]
    return values


def not_applied(config: Mapping[str, Any]) -> list[str]:
    return [key for key, neutral in _NOT_APPLIED.items() if config.get(key) and config[key] != neutral]
