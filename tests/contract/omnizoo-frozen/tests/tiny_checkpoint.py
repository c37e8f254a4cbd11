"""A tiny checkpoint with random weights, so that the tests need no download."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, MLP, LAYERS, VISION, PATCH = 64, 128, 2, 32, 8
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<image>"])
    return tokenizer


def tensor_shapes(vocab_size: int) -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm": (HIDDEN,),
        **{f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"},
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (MLP, HIDDEN),
        "mlp.up_proj": (MLP, HIDDEN),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    return {
        "vision.patches.weight": (VISION, 3, PATCH, PATCH),
        "vision.patches.bias": (VISION,),
        "vision.projector.weight": (HIDDEN, VISION),
        "vision.projector.bias": (HIDDEN,),
        "model.embed_tokens.weight": (vocab_size, HIDDEN),
        **{f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in layer.items()},
        "model.norm.weight": (HIDDEN,),
        "lm_head.weight": (vocab_size, HIDDEN),
    }


def write_checkpoint(folder: Path) -> Path:
    folder.mkdir(parents=True)
    tokenizer = byte_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    text_config = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": 2048,
    }
    files = {
        "config.json": {
            "model_type": "toy_frozen",
            "text_config": text_config,
            "vision_config": {"hidden_size": VISION, "patch_size": PATCH},
        },
        "preprocessor_config.json": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "max_grid": 4},
        "tokenizer_config.json": {"eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(shape, generator=generator) * 0.1 + (1 if "norm" in name else 0)
        for name, shape in tensor_shapes(tokenizer.get_vocab_size()).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already. Remove it, or name another folder.")
    print(f"Wrote {write_checkpoint(folder)}")
