"""Our own plugins keep the contract."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from conformance import pack
from omnizoo.cli import main
from omnizoo.testing import check_plugin


@pytest.mark.parametrize("name", ["qwen2.5-vl", "phi3.5-vision", "minicpm-o-2.6", "glm-4v"])
def test_a_tiny_checkpoint_passes(name):
    check_plugin(pack(name).model)


def test_the_command_runs_every_check(capsys):
    assert main(["plugin", "check", str(pack("qwen2-audio").model)]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 11


def test_smolvlm_passes_with_random_weights(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = sizes | {"image_size": 16, "patch_size": 4}
    turn = (
        "{{ m.role }}: {% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
        "<end_of_utterance>"
    )
    files = {
        "config.json": {"model_type": "smolvlm", "text_config": sizes | {"vocab_size": 272}, "vision_config": vision},
        "preprocessor_config.json": {"size": {"longest_edge": 64}},
        "tokenizer_config.json": {"chat_template": "{% for m in messages %}" + turn + "{% endfor %}"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check_plugin(tmp_path, load_format="dummy")


def test_qwen3_vl_passes_with_random_weights(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 3, 3], "mrope_interleaved": True}
    text = {"vocab_size": 592, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 24}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 16, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = {"model_type": "qwen3_vl", "text_config": text | {"rope_parameters": rope}, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (tmp_path / name).write_text(json.dumps({"size": {"shortest_edge": 4096, "longest_edge": 200_000}}))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copy(pack("qwen2-vl").folder / "files" / name, tmp_path)
    check_plugin(tmp_path, load_format="dummy")
