"""What `make_tiny_checkpoint` keeps, as transformers reads it, and the stand-in tokenizer."""

import json

import pytest
import transformers
from safetensors.torch import load_file

from omnizoo import InputError
from omnizoo.testing import make_tiny_checkpoint, write_stand_in_tokenizer

S, F = "sliding_attention", "full_attention"
SMALL = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def folder_with(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def shrink(tmp_path):
    def run(model_type, overrides=None, **keys):
        source = folder_with(tmp_path / "source", config={"model_type": model_type, **SMALL, **keys})
        return transformers.AutoConfig.from_pretrained(
            make_tiny_checkpoint(source, tmp_path / "tiny", overrides=overrides)
        )

    return run


@pytest.mark.parametrize(
    ("model_type", "keys", "types"),
    [
        ("gemma3_text", {}, [S] * 5 + [F]),
        ("gemma3_text", {"sliding_window_pattern": 4}, [S] * 3 + [F]),
        ("gemma3_text", {"layer_types": [S] * 25 + [F]}, [S] * 3 + [F]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 28}, [F] * 3 + [S]),
        ("qwen3_5_text", {"full_attention_interval": 5}, ["linear_attention"] * 4 + [F]),
        ("lfm2", {"full_attn_idxs": [2, 5, 8], "block_ff_dim": 8192}, ["conv", "conv", F]),
    ],
)
def test_a_layer_of_each_kind_is_kept_and_windows_shrink(shrink, model_type, keys, types):
    config = shrink(model_type, **keys)
    assert (config.layer_types, config.num_hidden_layers, config.intermediate_size) == (types, len(types), 192)
    assert S not in types or config.sliding_window == 8


def test_what_is_left_to_a_default_stays_so(shrink, tmp_path):
    shrink("gemma3_text")
    stated = json.loads((tmp_path / "tiny/config.json").read_text())
    assert not stated.keys() & {"layer_types", "sliding_window_pattern", "query_pre_attn_scalar", "rms_norm_eps"}


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 2}, {"layer_types": [S, F]}])
def test_the_depth_may_be_given_either_way(shrink, overrides):
    config = shrink("gemma3_text", overrides)
    assert (config.layer_types, config.num_hidden_layers) == ([S, F], 2)


def test_a_window_as_long_as_the_context_stays_none(shrink):
    assert shrink("phi3", sliding_window=4096, max_position_embeddings=4096).sliding_window == 4096


def test_each_kind_of_layer_has_one_that_shares_its_keys(shrink):
    config = shrink("gemma4_text", num_kv_shared_layers=18, vocab_size_per_layer_input=300, global_head_dim=512)
    shared = [kind for kind, mode in zip(config.layer_types, config.kv_sharing_modes, strict=True) if mode == "reuse"]
    assert shared == [S, F] and config.num_hidden_layers == 8


@pytest.mark.parametrize(
    ("model_type", "keys", "sparse"),
    [
        ("qwen3_moe", {"mlp_only_layers": [20]}, [0, 1, 2]),
        ("qwen3_moe", {"decoder_sparse_step": 4}, [3]),
        ("glm4_moe", {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4}, [3]),
    ],
)
def test_dense_and_expert_layers_are_both_kept(shrink, tmp_path, model_type, keys, sparse):
    config = shrink(model_type, **keys)
    routers = {n: t.shape[0] for n, t in load_file(tmp_path / "tiny/model.safetensors").items() if "gate.weight" in n}
    assert routers == {f"model.layers.{layer}.mlp.gate.weight": 8 for layer in sparse}
    assert (config.num_hidden_layers, config.num_experts_per_tok) == (4, 3)


def test_feature_levels_that_a_default_gives(shrink):
    config = shrink("qwen3_vl", text_config=SMALL)
    assert (config.vision_config.deepstack_visual_indexes, config.vision_config.depth) == ([0, 1], 3)


def test_an_encoder_and_decoder_in_one_section(shrink, tmp_path):
    config = shrink("whisper", decoder_start_token_id=1)
    assert (config.d_model, config.encoder_layers, config.decoder_layers, config.decoder_ffn_dim) == (64, 3, 3, 192)
    _, report = transformers.WhisperForConditionalGeneration.from_pretrained(
        tmp_path / "tiny", output_loading_info=True
    )
    assert not any(report.values())


@pytest.fixture
def settings(tmp_path):
    listed = {"1": {"content": "<bos>", "special": True}, "400": {"content": "\n\n", "special": False}}
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": {"image_token": "<img>"}}
    return folder_with(
        tmp_path,
        config={"model_type": "gemma3", "image_token_index": 450, "text_config": {"vocab_size": 500}},
        tokenizer_config={"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "added_tokens_decoder": listed}
        | named,
    )


def test_the_stand_in_has_the_checkpoints_ids_and_spells_any_text(settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_stand_in_tokenizer(settings, {"<clip>": 7}))
    assert tokenizer.encode("<img>\n\n<clip>") == [1, 450, 400, 7]
    assert len(tokenizer.encode("<eos>", add_special_tokens=False)) == 1
    text = "Grüße, 世界 \n\n!"
    assert tokenizer.decode(tokenizer.encode(f"<img>{text}<eos>"), skip_special_tokens=True) == text
    with pytest.raises(InputError, match="already"):
        write_stand_in_tokenizer(settings)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [({"<a>": 1}, "another"), ({"<bos>": 2}, "another"), ({"<a>": 500}, "vocab_size"), ("<a>", "a list")],
)
def test_the_stand_in_refuses_ids_that_cannot_be(settings, tokens, message):
    with pytest.raises(InputError, match=message):
        write_stand_in_tokenizer(settings, tokens)
    assert not (settings / "tokenizer.json").exists()
