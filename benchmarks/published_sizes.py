"""Checkpoints at the published models' sizes, with no weights: a conformance pack's files under a larger config."""

import json
import shutil
from pathlib import Path
from typing import Any

PACKS = Path(__file__).parent.parent / "tests" / "conformance"


def _decoder(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int, at: str = "") -> dict[str, Any]:
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }
    return {at + key: value for key, value in sizes.items()}


def _section(name: str, **sizes: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in sizes.items()}


_SIGLIP = _section(
    "vision_config", hidden_size=1152, intermediate_size=4304, num_attention_heads=16, num_hidden_layers=27
)
_PHI = {
    **_decoder(3072, 8192, 32, 32, 32, 32064),
    "img_processor.image_dim_out": 1024,
    "original_max_position_embeddings": 4096,
    "max_position_embeddings": 131072,
}
_GLM = {
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "num_layers": 40,
    "padded_vocab_size": 151552,
    "num_attention_heads": 32,
    "kv_channels": 128,
    **_section("vision_config", hidden_size=1792, intermediate_size=15360, num_heads=16, num_hidden_layers=63),
    **_section("vision_config", image_size=1120, num_positions=6401),
}
_HYBRID_LAYERS = ["linear_attention"] * 3 + ["full_attention"]
_QWEN3_5 = {  # what its sizes have in common
    **_section("text_config", head_dim=256, max_position_embeddings=262144, full_attention_interval=4),
    **_section("text_config", linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128),
    "text_config.rope_parameters.rope_theta": 10_000_000,
}
_QWEN3_5_SMALL = {
    **_QWEN3_5,
    **_decoder(1024, 3584, 24, 8, 2, 248320, at="text_config."),
    **_section("text_config", layer_types=_HYBRID_LAYERS * 6, linear_num_value_heads=16),
}
_SLIDING_LAYERS = ["sliding_attention"] * 5 + ["full_attention"]
_GEMMA4 = {
    **_section("text_config", head_dim=256, global_head_dim=512, vocab_size_per_layer_input=262144),
    "vision_config.position_embedding_size": 10240,
}
_LARGE_ROTARY_TOWER = {
    **_section("vision_config", depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16),
    **_section("vision_config", out_hidden_size=2048, num_position_embeddings=2304),
}

SIZES: dict[str, dict[str, Any]] = {
    "qwen2-vl": {  # 2B
        **_decoder(1536, 8960, 28, 12, 2, 151936),
        **_section("vision_config", depth=32, embed_dim=1280, num_heads=16, hidden_size=1536),
        "rope_scaling.mrope_section": [16, 24, 24],
    },
    "qwen2.5-vl": {  # 3B
        **_decoder(2048, 11008, 36, 16, 2, 151936),
        **_section("vision_config", depth=32, hidden_size=1280, intermediate_size=3420, num_heads=16),
        **_section("vision_config", out_hidden_size=2048, fullatt_block_indexes=[7, 15, 23, 31]),
        "rope_scaling.mrope_section": [16, 24, 24],
    },
    "qwen2-audio": {
        **_decoder(4096, 11008, 32, 32, 32, 156032, at="text_config."),
        **_section("audio_config", d_model=1280, encoder_attention_heads=20, encoder_ffn_dim=5120, encoder_layers=32),
    },
    "qwen3-vl": {  # 4B
        **_decoder(2560, 9728, 36, 32, 8, 151936, at="text_config."),
        **_section("text_config", head_dim=128, rope_theta=5_000_000),
        **_section("vision_config", depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16),
        **_section("vision_config", out_hidden_size=2560, num_position_embeddings=2304),
        "vision_config.deepstack_visual_indexes": [5, 11, 17],
        "text_config.rope_scaling.mrope_section": [24, 20, 20],
        "tie_word_embeddings": True,
    },
    "qwen3-vl-moe": {  # 30B-A3B
        **_decoder(2048, 6144, 48, 32, 4, 151936, at="text_config."),
        **_section("text_config", head_dim=128, rope_theta=5_000_000, max_position_embeddings=262144),
        **_section("text_config", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
        **_LARGE_ROTARY_TOWER,
        "vision_config.deepstack_visual_indexes": [8, 16, 24],
        "text_config.rope_scaling.mrope_section": [24, 20, 20],
    },
    "qwen3.5": {  # 0.8B
        **_QWEN3_5_SMALL,
        **_section("vision_config", depth=12, hidden_size=768, intermediate_size=3072, num_heads=12),
        **_section("vision_config", out_hidden_size=1024, num_position_embeddings=2304),
        "text_config.rope_parameters.mrope_section": [11, 11, 10],
    },
    "qwen3.5-moe": {  # 35B-A3B
        **_QWEN3_5,
        **_decoder(2048, 0, 40, 16, 2, 248320, at="text_config."),
        **_section("text_config", layer_types=_HYBRID_LAYERS * 10, linear_num_value_heads=32),
        **_section("text_config", num_experts=256, num_experts_per_tok=8),
        **_section("text_config", moe_intermediate_size=512, shared_expert_intermediate_size=512),
        **_LARGE_ROTARY_TOWER,
        "text_config.rope_parameters.mrope_section": [11, 11, 10],
    },
    "gemma3": {  # 4B
        **_decoder(2560, 10240, 34, 8, 4, 262208, at="text_config."),
        **_section("text_config", head_dim=256, query_pre_attn_scalar=256, sliding_window=1024),
        **_section("text_config", sliding_window_pattern=6, max_position_embeddings=131072),
        **_SIGLIP,
        "vision_config.image_size": 896,
        "mm_tokens_per_image": 256,
    },
    "gemma4-e": {  # E2B
        **_GEMMA4,
        **_decoder(1536, 6144, 35, 8, 1, 262144, at="text_config."),
        **_section("text_config", layer_types=_SLIDING_LAYERS[1:] * 7, num_kv_shared_layers=20, sliding_window=512),
        **_section("text_config", hidden_size_per_layer_input=256, max_position_embeddings=131072),
        **_section("vision_config", hidden_size=768, intermediate_size=3072, num_hidden_layers=16, head_dim=64),
        **_section("vision_config", num_attention_heads=12, num_key_value_heads=12),
        **_section("audio_config", hidden_size=1024, num_attention_heads=8, num_hidden_layers=12),
        **_section("audio_config", output_proj_dims=1536, subsampling_conv_channels=[128, 32], attention_logit_cap=50),
    },
    "gemma4-moe": {  # 26B-A4B
        **_GEMMA4,
        **_decoder(2816, 2112, 30, 16, 8, 262144, at="text_config."),
        **_section("text_config", layer_types=_SLIDING_LAYERS * 5, num_global_key_value_heads=2, sliding_window=1024),
        **_section("text_config", num_experts=128, top_k_experts=8, moe_intermediate_size=704),
        **_SIGLIP,
        **_section("vision_config", head_dim=72, num_key_value_heads=16),
        "text_config.max_position_embeddings": 262144,
    },
    "phi3-vision": {**_PHI, "sliding_window": 131072},
    "phi3.5-vision": {**_PHI, "sliding_window": 262144},
    "minicpm-v-2.0": {**_decoder(2304, 5760, 40, 36, 36, 122753), "dim_model_base": 256},
    "minicpm-v-2.5": {**_decoder(4096, 14336, 32, 32, 8, 128256), **_SIGLIP},
    "minicpm-v-2.6": {**_decoder(3584, 18944, 28, 28, 4, 151666), **_SIGLIP},
    "minicpm-v-4.6": {**_QWEN3_5_SMALL, **_SIGLIP, "text_config.vocab_size": 248094, "insert_layer_id": 6},
    "minicpm-o-2.6": {
        **_decoder(3584, 18944, 28, 28, 4, 151700),
        **_SIGLIP,
        **_section("audio_config", d_model=1024, encoder_attention_heads=16, encoder_ffn_dim=4096, encoder_layers=24),
    },
    "glm-4v": _GLM,
    "cogagent": _GLM,
    "glm-4.1v": {  # 9B
        **_decoder(4096, 13696, 40, 32, 2, 151552, at="text_config."),
        **_section("text_config.rope_parameters", mrope_section=[8, 12, 12], rope_theta=10_000),
        **_section("vision_config", depth=24, hidden_size=1536, intermediate_size=13696, num_heads=12),
        **_section("vision_config", out_hidden_size=4096, image_size=336),
        "text_config.max_position_embeddings": 65536,
    },
    "glm-ocr": {
        **_decoder(1536, 4608, 16, 16, 8, 59392, at="text_config."),
        **_section("text_config", head_dim=128, max_position_embeddings=131072),
        **_section("text_config.rope_parameters", mrope_section=[16, 24, 24], rope_theta=10_000),
        **_section("vision_config", depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16),
        "vision_config.out_hidden_size": 1536,
    },
}
QWEN2_VL_7B = {
    **_decoder(3584, 18944, 28, 28, 4, 152064),
    "vision_config.hidden_size": 3584,
    "tie_word_embeddings": False,
}
"""Changes to the 2B's sizes."""
# These packs give media fewer pixels or tokens, so that short videos reach the bound and prompts stay short.
_PROCESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "glm-4.1v": ("video_preprocessor_config.json", {"size": {"shortest_edge": 12544, "longest_edge": 47040000}}),
    "gemma3": ("preprocessor_config.json", {"size": {"height": 896, "width": 896}}),
    "gemma4-e": ("processor_config.json", {"image_processor.max_soft_tokens": 280}),
    "gemma4-moe": ("processor_config.json", {"image_processor.max_soft_tokens": 280}),
}
_DEPTHS = ("num_hidden_layers", "num_layers", "depth", "encoder_layers")
# What else counts layers.
_WITH_TWO_LAYERS = {
    "vision_config.fullatt_block_indexes": [0],
    "vision_config.deepstack_visual_indexes": [0, 1],
    "text_config.sliding_window_pattern": 2,
    "text_config.num_kv_shared_layers": 0,
    "insert_layer_id": 0,
}


def two_layers(pack: str) -> dict[str, Any]:
    """Changes that keep the published widths, with two layers wherever the config counts them."""
    changes: dict[str, Any] = {key: 2 for key in SIZES[pack] if key.rpartition(".")[2] in _DEPTHS}
    changes |= {key: value for key, value in _WITH_TWO_LAYERS.items() if key in SIZES[pack]}
    changes |= {key: value[-2:] for key, value in SIZES[pack].items() if key.endswith("layer_types")}
    return changes | ({"img_processor.layer_idx": 2} if pack.startswith("phi") else {})


def write_published_size(pack: str, folder: Path, changes: dict[str, Any] | None = None) -> Path:
    """For `load_format="dummy"`. `changes` has further config values by dotted key, such as fewer layers."""
    shutil.copytree(PACKS / pack / "files", folder, dirs_exist_ok=True)
    _change(folder / "config.json", SIZES[pack] | (changes or {}))
    if pack in _PROCESSORS:
        name, settings = _PROCESSORS[pack]
        _change(folder / name, settings)
    return folder


def _change(file: Path, changes: dict[str, Any]) -> None:
    content = json.loads(file.read_text(encoding="utf-8"))
    for path, value in changes.items():
        *sections, key = path.split(".")
        level = content
        for section in sections:
            level = level[section]
        level[key] = value
    file.write_text(json.dumps(content), encoding="utf-8")
