"""The architectures, and where each departs from the common reading of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from omnizoo.plugin import DecoderSpec

_TOWERS = ("vision_config", "audio_config", "mm_vision_tower", "vision_tower")
_EXPERTS = (
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
    *("decoder_sparse_step", "mlp_only_layers"),
)
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class Variant:
    name: str
    architecture: str
    defaults: Mapping[str, Any]
    """For keys that a config may leave out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the `DecoderSpec` on which the config has no say."""
    windows: Literal["never", "always", "if switched on", "in later layers"]
    """When `sliding_window` applies."""
    has_experts: bool = False
    stop_tokens: tuple[str, ...] = ("<|im_end|>",)
    """Ends of a turn, which fine-tunes often leave out of their configs. Those that the tokenizer lacks do nothing."""

    def decoder(self, stated: Mapping[str, Any]) -> tuple[DecoderSpec, int | None]:
        """With the window, if that shortens the context. Within it, every token sees all that came before."""
        config = {**self.defaults, **stated}
        spec = DecoderSpec.from_config({**config, "use_sliding_window": False}, **self.fixed)
        layers = {key: config[key] for key in _EXPERTS if key in config and self.has_experts}
        if self.has_experts and not layers.keys() & {"num_experts", "num_local_experts"}:
            layers["num_experts"] = 128
        kinds = ["full_attention" if kind == "sliding_attention" else kind for kind in config.get("layer_types") or ()]
        spec = spec.with_layers_from({**layers, "layer_types": kinds})
        if (window := self._window(config)) and window < spec.context_length:
            return replace(spec, context_length=window), window
        return spec, None

    def _window(self, config: Mapping[str, Any]) -> int | None:
        applies = self.windows == "always" or (self.windows != "never" and config.get("use_sliding_window"))
        if applies and self.windows == "in later layers":
            kinds = config.get("layer_types")
            applies = (
                "sliding_attention" in kinds if kinds else config["max_window_layers"] < config["num_hidden_layers"]
            )
        return config.get("sliding_window", 4096) if applies else None


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "max_window_layers": 28}
VARIANTS = {
    "llama": Variant(
        name="Llama",
        architecture="LlamaForCausalLM",
        defaults={"max_position_embeddings": 2048},
        windows="never",
        stop_tokens=("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    ),
    "mistral": Variant(
        name="Mistral",
        architecture="MistralForCausalLM",
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8},
        fixed={"qkv_bias": False, "output_bias": False, "mlp_bias": False},
        windows="always",
    ),
    "qwen2": Variant(
        name="Qwen2",
        architecture="Qwen2ForCausalLM",
        defaults=_QWEN,
        fixed={"qkv_bias": True, "output_bias": False, "mlp_bias": False},
        windows="in later layers",
        stop_tokens=_QWEN_STOPS,
    ),
    "qwen3": Variant(
        name="Qwen3",
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN | {"head_dim": 128},
        fixed={"qk_norm": True, "mlp_bias": False},
        windows="in later layers",
        stop_tokens=_QWEN_STOPS,
    ),
    "qwen3_moe": Variant(
        name="Qwen3-MoE",
        architecture="Qwen3MoeForCausalLM",
        defaults=_QWEN
        | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
        fixed={"qk_norm": True, "mlp_bias": False},
        windows="if switched on",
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
