"""Our own plugins keep the contract."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from conformance import pack
from omnizoo.cli import main
from omnizoo.testing import check_plugin
from omnizoo.testing.contract import run_checks


@pytest.mark.parametrize(
    "name",
    ["qwen2.5-vl", "qwen3-vl", "qwen3.5", "phi3.5-vision", "minicpm-o-2.6", "minicpm-v-4.6", "glm-4v", "glm-4.1v"],
)
def test_a_tiny_checkpoint_passes(name):
    check_plugin(pack(name).model)


def test_the_command_runs_every_check(capsys):
    assert main(["plugin", "check", str(pack("qwen2-audio").model)]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 12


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


def test_a_dummy_that_media_limits_would_refuse_fails_the_check_and_is_planned_within_them(monkeypatch, capsys):
    monkeypatch.setattr("omnizoo.plugin.grids.geometry.Sizing.costliest", lambda *_: (825_600, 825_600))
    model = str(pack("qwen3-vl").model)
    assert main(["inspect", model, "--memory", "70GiB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["worst_case"]["image"]["size"] == "16384x16384"
    dummy = next(outcome for outcome in run_checks(model, {}) if outcome.check == "dummy")
    assert "825600x825600 exceeds the default media_limits" in str(dummy.failures[0])
