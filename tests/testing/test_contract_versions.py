"""What depends on the contract that a plugin declares, and on the other plugins."""

import logging
from dataclasses import replace

import pytest
import torch

import omnizoo_qwen2_audio
from conformance import pack
from omnizoo import CheckpointError, SamplingParams
from omnizoo.layers import Linear
from omnizoo.plugin import DecoderSpec, PluginInfo, Rotary, hookimpl, register_plugin
from omnizoo.testing import ContractError, check_plugin

PACK = pack("qwen2-audio")
WITH_A_KEY = {"plugin": "other", "language_model_only": True, "hf_overrides": {"text_config": {"logits_scaling": 8}}}


@pytest.fixture
def offer():
    def register(contract, make_family):
        hooks = {
            "omnizoo_plugin": hookimpl(lambda: PluginInfo(contract=contract)),
            "omnizoo_family": hookimpl(lambda checkpoint: make_family(checkpoint)),
        }
        register_plugin("other", type("Other", (), hooks))

    yield register
    register_plugin("other", None)


@pytest.fixture(autouse=True)
def _any_imports(monkeypatch):
    monkeypatch.setattr("omnizoo.testing.contract.check_imports", lambda subject: None)


def test_a_key_that_is_ignored_fails_the_check_from_contract_1_1_on(offer, caplog):
    offer((1, 0), omnizoo_qwen2_audio.omnizoo_family)
    check_plugin(PACK.model, **WITH_A_KEY)
    assert "logits_scaling" in caplog.text
    offer((1, 1), omnizoo_qwen2_audio.omnizoo_family)
    with pytest.raises(ContractError, match=r"config: .* logits_scaling: .* handles=\('logits_scaling',\)\.$"):
        check_plugin(PACK.model, **WITH_A_KEY)


PLAIN, OWN = {"rope_theta": 1e4}, {"rotary": Rotary.plain(16, 1e4, "interleaved")}


@pytest.mark.parametrize(
    ("keys", "changes", "under_1_0", "under_1_1"),
    [
        ({"head_dim": 8}, {"head_size": 24}, (4, 24, 4, False), (4, 24, 12, False)),
        ({}, {"num_heads": 8}, (4, 16, 8, False), (8, 8, 4, False)),
        ({"rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN}}, {}, *[(4, 16, 8, False)] * 2),
        (
            {"rope_parameters": {"full_attention": {}, "sliding_attention": PLAIN}},
            OWN,
            (4, 16, 8, False),
            (4, 16, 8, True),
        ),
    ],
)
def test_other_fields_follow_a_given_one_only_from_contract_1_1_on(offer, keys, changes, under_1_0, under_1_1):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    config, found = sizes | {"num_attention_heads": 4, "max_position_embeddings": 256} | keys, []

    def read(checkpoint):
        spec = DecoderSpec.from_config(config, **changes)
        found.append(
            (spec.num_kv_heads, spec.head_size, len(spec.rotary.inverse_frequencies), bool(spec.sliding_rotary))
        )

    for contract in ((1, 0), (1, 1)):
        offer(contract, read)
        with pytest.raises(CheckpointError, match="does not serve"):
            PACK.llm(plugin="other")
    assert found == [under_1_0, under_1_1]


class CapsItself:
    def __init__(self, spec, weights):
        self.spec, self.head = spec, Linear(weights / spec.names.head, spec.hidden_size, spec.vocab_size, bias=False)

    def __call__(self, x, step):
        heads = x.view(len(x), self.spec.num_heads, -1)
        for layer in range(self.spec.num_layers):
            step.attend(layer, heads.clone(), heads.clone(), heads.clone())
        return x

    def logits(self, x):
        return torch.full_like(self.head(x), -1).index_fill_(1, torch.tensor([5]), 1)  # as capped at 1


@pytest.mark.parametrize(("contract", "gap"), [((1, 0), 2), ((1, 1), 2 * torch.tensor(1.0).tanh().item())])
def test_the_core_caps_a_decoder_modules_logits_only_from_contract_1_1_on(offer, contract, gap):
    def with_module(checkpoint):
        family = omnizoo_qwen2_audio.omnizoo_family(checkpoint)
        return replace(
            family,
            decoder_module=lambda weights: CapsItself(family.decoder, weights),
            unused_tensors=("language_model.model.*",),
        )

    offer(contract, with_module)
    llm = PACK.llm(**WITH_A_KEY | {"hf_overrides": {"text_config": {"final_logit_softcapping": 1.0}}})
    (output,) = llm.generate("Hi", SamplingParams(temperature=0, max_tokens=1, logprobs=2))
    second, first = sorted(entry.logprob for entry in output.outputs[0].logprobs[0].values())
    assert first - second == pytest.approx(gap, abs=1e-5)


@pytest.mark.parametrize(("error", "is_said"), [(CheckpointError, False), (KeyError, False), (ZeroDivisionError, True)])
def test_a_plugin_that_declines_is_silent_while_another_serves(offer, caplog, error, is_said):
    def decline(checkpoint):
        DecoderSpec.from_config(checkpoint.config["text_config"] | {"logits_scaling": 8})
        raise error("this one is unsupported")

    offer((1, 1), decline)
    with caplog.at_level(logging.INFO):
        PACK.llm(language_model_only=True, max_model_len=77)
    assert ("unsupported" in caplog.text) == is_said and "logits_scaling" not in caplog.text
    with pytest.raises(CheckpointError, match="unsupported"):
        PACK.llm(plugin="other")
