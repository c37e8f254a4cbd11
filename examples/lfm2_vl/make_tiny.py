"""Writes tiny-lfm2-vl: random weights, small tiles and a tokenizer of single bytes, so nothing is downloaded."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from omnizoo.testing import make_tiny_checkpoint, write_stand_in_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
TEXT = {"model_type": "lfm2", "vocab_size": 400, "hidden_size": 1024, "block_ff_dim": 6656, "block_multiple_of": 48}
TEXT |= {"num_hidden_layers": 4, "full_attn_idxs": [2], "num_attention_heads": 16, "max_position_embeddings": 4096}
VISION = {"model_type": "siglip2_vision_model", "hidden_size": 768, "intermediate_size": 3072, "num_patches": 25}
VISION |= {"num_hidden_layers": 12, "num_attention_heads": 12, "vision_use_head": False}
SIZES = {"tile_size": 96, "max_tiles": 6, "min_image_tokens": 4, "max_image_tokens": 8}
FILES = {
    "config": {"model_type": "lfm2_vl", "text_config": TEXT, "vision_config": VISION},
    "preprocessor_config": {"processor_class": "Lfm2VlProcessor", **SIZES},
    "tokenizer_config": {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>"},
    "chat_template": {"chat_template": TEMPLATE},
}
PLACES = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
MARKERS = ["<|im_start|>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *PLACES, "<image>"]

with TemporaryDirectory() as settings:
    for name, content in FILES.items():
        Path(settings, f"{name}.json").write_text(json.dumps(content))
    write_stand_in_tokenizer(settings, {token: number for number, token in enumerate(MARKERS, 397 - len(MARKERS))})
    make_tiny_checkpoint(settings, "tiny-lfm2-vl")
