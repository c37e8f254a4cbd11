"""The architectures, and where each departs from the common reading of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omnizoo.plugin import DecoderSpec, GgufMapping, gguf_decoder

_TOWERS = ("vision_config", "audio_config", "mm_vision_tower", "vision_tower")
_WINDOWS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class Variant:
    name: str
    architecture: str
    gguf_architecture: str
    defaults: Mapping[str, Any]
    """For keys that a config may leave out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the `DecoderSpec` on which the config has no say."""
    ignored: tuple[str, ...] = ()
    """Keys that transformers does not read for this architecture."""
    has_experts: bool = False
    stop_tokens: tuple[str, ...] = ("<|im_end|>",)
    """Ends of a turn, which fine-tunes often leave out of their configs. Those that the tokenizer lacks do nothing."""

    def decoder(self, stated: Mapping[str, Any]) -> DecoderSpec:
        config = {**self.defaults, **stated}
        if self.has_experts and not config.keys() & {"num_experts", "num_local_experts"}:
            config["num_experts"] = 128
        return DecoderSpec.from_config(config, handles=self.ignored, hybrid=self.has_experts, **self.fixed)

    def gguf_mapping(self, decoder: DecoderSpec) -> GgufMapping:
        tensors = gguf_decoder(decoder, pairs_rotary_rows=self.gguf_architecture == "llama")
        return GgufMapping(architectures=(self.gguf_architecture,), tensors=tensors, unused=("rope_freqs.weight",))


_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
VARIANTS = {
    "llama": Variant(
        name="Llama",
        architecture="LlamaForCausalLM",
        gguf_architecture="llama",
        defaults={"max_position_embeddings": 2048},
        ignored=_WINDOWS,
        stop_tokens=("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    ),
    "mistral": Variant(
        name="Mistral",
        architecture="MistralForCausalLM",
        gguf_architecture="llama",
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        fixed={"qkv_bias": False, "output_bias": False, "mlp_bias": False},
        ignored=_WINDOWS[1:],
    ),
    "qwen2": Variant(
        name="Qwen2",
        architecture="Qwen2ForCausalLM",
        gguf_architecture="qwen2",
        defaults=_QWEN,
        fixed={"qkv_bias": True, "output_bias": False, "mlp_bias": False},
        stop_tokens=_QWEN_STOPS,
    ),
    "qwen3": Variant(
        name="Qwen3",
        architecture="Qwen3ForCausalLM",
        gguf_architecture="qwen3",
        defaults=_QWEN | {"head_dim": 128},
        fixed={"qk_norm": True, "mlp_bias": False},
        stop_tokens=_QWEN_STOPS,
    ),
    "qwen3_moe": Variant(
        name="Qwen3-MoE",
        architecture="Qwen3MoeForCausalLM",
        gguf_architecture="qwen3moe",
        defaults=_QWEN
        | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
        fixed={"qk_norm": True, "mlp_bias": False},
        ignored=_WINDOWS[2:],
        has_experts=True,
        stop_tokens=_QWEN_STOPS,
    ),
}


def variant_of(config: Mapping[str, Any]) -> Variant | None:
    """Classifiers, embedders and models with a tower borrow these `model_type`s, and are not served."""
    variant = VARIANTS.get(str(config.get("model_type")))
    # The first conversions of Llama spell it LLaMA.
    stated = [str(name).lower() for name in config.get("architectures") or ()]
    if variant is None or stated != [variant.architecture.lower()]:
        return None
    return None if config.get("is_causal") is False or any(map(config.get, _TOWERS)) else variant
