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
    "phi3.5-vision": {
        **_decoder(3072, 8192, 32, 32, 32, 32064),
        "img_processor.image_dim_out": 1024,
        "original_max_position_embeddings": 4096,
        "max_position_embeddings": 131072,
        "sliding_window": 262144,
    },
    "minicpm-v-2.6": {**_decoder(3584, 18944, 28, 28, 4, 151666), **_SIGLIP},
    "minicpm-o-2.6": {
        **_decoder(3584, 18944, 28, 28, 4, 151700),
        **_SIGLIP,
        **_section("audio_config", d_model=1024, encoder_attention_heads=16, encoder_ffn_dim=4096, encoder_layers=24),
    },
    "glm-4v": {
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "num_layers": 40,
        "padded_vocab_size": 151552,
        "num_attention_heads": 32,
        "kv_channels": 128,
        **_section("vision_config", hidden_size=1792, intermediate_size=15360, num_heads=16, num_hidden_layers=63),
        **_section("vision_config", image_size=1120, num_positions=6401),
    },
}


def write_published_size(pack: str, folder: Path, changes: dict[str, Any] | None = None) -> Path:
    """For `load_format="dummy"`. `changes` has further config values by dotted key, such as fewer layers."""
    shutil.copytree(PACKS / pack / "files", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for path, value in (SIZES[pack] | (changes or {})).items():
        *sections, key = path.split(".")
        level = config
        for section in sections:
            level = level[section]
        level[key] = value
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder
