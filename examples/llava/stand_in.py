"""Writes LLaVA-1.5-7B's settings, without weights and with a tokenizer of single bytes, so nothing is downloaded."""

import json
from pathlib import Path

from omnizoo.testing import write_stand_in_tokenizer

TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: {% for part in message.content %}"
    "{{ '<image>\\n' if part.type == 'image' else part.text + ' ' }}{% endfor %}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
TEXT = {"model_type": "llama", "vocab_size": 320, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
VISION = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096, "image_size": 336}
VISION |= {"num_hidden_layers": 24, "num_attention_heads": 16, "patch_size": 14}
FILES = {
    "config": {"model_type": "llava", "image_token_index": 259, "text_config": TEXT, "vision_config": VISION},
    "preprocessor_config": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 336},
        "crop_size": {"height": 336, "width": 336},
    },
    "processor_config": {
        "processor_class": "LlavaProcessor",
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
    "tokenizer_config": {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"},
    "chat_template": {"chat_template": TEMPLATE},
}

folder = Path("llava-settings")
folder.mkdir(exist_ok=True)
(folder / "tokenizer.json").unlink(missing_ok=True)
for name, content in FILES.items():
    (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
write_stand_in_tokenizer(folder, {"<s>": 1, "</s>": 2, "<image>": 259})
