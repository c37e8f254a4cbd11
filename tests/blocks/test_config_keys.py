"""What `DecoderSpec.from_config` reads, against transformers, and what it says of the keys that it does not."""

import json
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from omnizoo import LLM, CheckpointError, SamplingParams
from omnizoo.plugin import (
    AttentionRule,
    DecoderNames,
    DecoderSpec,
    Family,
    PluginInfo,
    PromptFormat,
    Rotary,
    hookimpl,
    register_plugin,
)

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SANDWICH = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
NAMES = DecoderNames(mlp_norm="pre_feedforward_layernorm", **SANDWICH)
TABLES = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = {
    "Gemma2": {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "Gemma3Text": {
        "rope_parameters": TABLES,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 1))


@hookimpl
def omnizoo_family(checkpoint):
    config = checkpoint.config
    spec = DecoderSpec.from_config(
        config,
        names=NAMES,
        norm_offset=1.0,
        qk_norm=checkpoint.model_type == "gemma3_text",
        embedding_scale=config["hidden_size"] ** 0.5,
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        tied=True,
    )
    return Family(name="Sandwich", decoder=spec, modalities=[], prompt_format=PromptFormat(checkpoint))


@pytest.fixture
def plugin():
    register_plugin("sandwich", sys.modules[__name__])
    yield "sandwich"
    register_plugin("sandwich", None)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_windows_caps_tables_and_the_activation_match_transformers(tmp_path, caplog, plugin, name, kernels):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES, **MODELS[name], sliding_window=7, query_pre_attn_scalar=9)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    model.eval().save_pretrained(tmp_path)
    Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "1"}))
    prompt = torch.randint(64, (50,)).tolist()
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    with LLM(tmp_path, plugin=plugin, dtype="float32", kernels=kernels, max_num_batched_tokens=19) as llm:
        (answer,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs
    wanted = model(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, 49:].log_softmax(-1).max(-1)
    assert list(answer.token_ids) == wanted.indices.tolist()
    found = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    assert found == pytest.approx(wanted.values.tolist(), abs=2e-5)
    assert "changes the arithmetic" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({}, [8, 8, 8]),
        ({"use_sliding_window": False}, [None] * 3),
        ({"max_window_layers": 1}, [None] * 3),
        ({"max_window_layers": 1, "use_sliding_window": True}, [None, 8, 8]),
        ({"sliding_window_pattern": 2}, [8, None, 8]),
        ({"sliding_window_pattern": "LLG"}, [8, 8, None]),
        ({"sliding_window": 256}, [None] * 3),
    ],
)
def test_which_layers_slide(keys, windows):
    spec = DecoderSpec.from_config(SIZES | {"sliding_window": 8} | keys)
    assert [attention.rule.window for attention, _ in spec.expand_layers()] == windows


@pytest.mark.parametrize(
    ("key", "value", "field"),
    [
        ("query_pre_attn_scalar", 9, {"attention_scale": 1 / 3}),
        ("embedding_multiplier", 12, {"embedding_scale": 12}),
        ("layer_norm_eps", 1e-5, {"norm_eps": 1e-5}),
        ("rope_local_base_freq", 1e4, {"sliding_rotary": Rotary.plain(16, 1e4)}),
        ("no_rope_layers", [1, 1, 0], None),
        ("num_experts", 4, None),
        ("layer_types", ["conv", "full_attention", "conv"], None),
    ],
)
def test_a_key_that_is_not_read_is_named_unless_the_caller_sees_to_it(caplog, key, value, field):
    config = SIZES | {key: value}
    assert DecoderSpec.from_config(config, handles=(key,)).unhandled_keys == ()
    assert not field or DecoderSpec.from_config(config, **field).unhandled_keys == ()
    assert not caplog.text
    assert DecoderSpec.from_config(config).unhandled_keys == (key,)
    assert f"config's {key} changes the arithmetic" in caplog.text


def test_values_that_change_nothing_pass_in_silence(caplog):
    neutral = {"query_pre_attn_scalar": 16, "logit_scale": 1.0, "clip_qkv": None, "use_qk_norm": False}
    assert DecoderSpec.from_config(SIZES | neutral) == DecoderSpec.from_config(SIZES)
    assert not caplog.text


def test_what_the_caller_supplies_or_handles_is_not_read():
    odd = {"hidden_act": "xielu", "rope_scaling": {"rope_type": "novel"}, "final_logit_softcapping": 30.0}
    config = {key: value for key, value in SIZES.items() if key != "intermediate_size"} | odd
    given = {"activation": "relu", "rotary": Rotary.plain(8, 100.0), "mlp_size": 5}
    spec = DecoderSpec.from_config(config, handles=("final_logit_softcapping",), **given)
    assert spec == replace(DecoderSpec.from_config(SIZES), **given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shares_layer": 2}, "an earlier layer only"),
        ({"shares_layer": 0, "rule": AttentionRule(window=4)}, "the same heads and window"),
        ({"rotary": Rotary.plain(32, 100.0)}, "32 channels cannot rotate in a head of size 16"),
    ],
)
def test_layers_that_cannot_work_are_refused(changes, message):
    spec = DecoderSpec.from_config(SIZES)
    *first, (attention, mlp) = spec.expand_layers()
    with pytest.raises(CheckpointError, match=message):
        replace(spec, layers=(*first, (replace(attention, **changes), mlp)))
