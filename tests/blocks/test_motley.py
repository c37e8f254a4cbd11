"""A decoder module with windows, shared keys, recurrent state and stacked experts, against the same on blocks."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from conformance import BACK_ENDS
from engine.support import ask, assert_same, greedy
from omnizoo import LLM, EngineArgs
from omnizoo.lora.request import LoRARequest
from omnizoo.plugin import Attention, KeysAndValues, register_plugin
from omnizoo.startup.config import configure

from . import motley
from .test_decoder_module import PROMPTS, VOCABULARY

CONFIG = {"model_type": "motley", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": 96}
OPTIONS = {"dtype": "float32", "enable_lora": True}
MODULE = {"hf_overrides": {"is_module": True}}
PARAMS = greedy(6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("motley")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")).save(str(folder / "tokenizer.json"))
    register_plugin("motley", motley)
    shapes = configure(EngineArgs(folder, load_format="dummy")).blueprint.shapes
    shapes = {name: shape for name, shape in shapes.items() if ".experts." not in name}
    shapes |= {
        "model.layers.1.mlp.experts.gate_up_proj": (4, 48, 32),
        "model.layers.1.mlp.experts.down_proj": (4, 32, 24),
    }
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) * 0.25 + (len(shape) == 1) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    yield folder
    register_plugin("motley", None)


@pytest.fixture(scope="module")
def requests(folder):
    """Each prompt under the base, an adapter of an expert and of keys, and one that replaces a bare tensor."""
    torch.manual_seed(1)
    outputs = {"0.self_attn.k_proj": 16, "1.mlp.experts.2.up_proj": 24}
    updates = {f"{name}.lora_A.weight": torch.randn(2, 32) / 4 for name in outputs}
    updates |= {f"{name}.lora_B.weight": torch.randn(width, 2) / 4 for name, width in outputs.items()}
    adapters = [None]
    for number, tensors in enumerate([updates, updates | {"1.average.weight": torch.randn(32) + 2}], 1):
        (own := folder / f"adapter-{number}").mkdir()
        (own / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
        named = {f"base_model.model.model.layers.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, own / "adapter_model.safetensors")
        adapters.append(LoRARequest(own.name, number, str(own)))
    return [({"prompt_token_ids": prompt}, adapter) for prompt in PROMPTS[::3] for adapter in adapters]


@pytest.fixture(scope="module")
def expected(folder, requests):
    """On blocks, one request at a time and each in one piece."""
    llm = LLM(folder, **OPTIONS, kernels="reference", enable_prefix_caching=False)
    outputs = [llm.generate(prompt, PARAMS, lora_request=adapter, use_tqdm=False)[0] for prompt, adapter in requests]
    assert len({round(output.outputs[0].cumulative_logprob, 2) for output in outputs}) == len(outputs)
    return outputs


@pytest.mark.parametrize("form", [{}, MODULE], ids=["blocks", "module"])
@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_mixed_adapters_chunks_and_prefix_hits_change_nothing(folder, requests, expected, kernels, form):
    llm = LLM(folder, **OPTIONS, **form, kernels=kernels, max_num_batched_tokens=37)
    prompts, adapters = map(list, zip(*requests, strict=True))
    for cached in (0, 48):
        outputs = llm.generate(prompts, PARAMS, lora_request=adapters, use_tqdm=False)
        assert outputs[-1].num_cached_tokens == cached
        for output, wanted in zip(outputs, expected, strict=True):
            assert_same(output, wanted)


def test_a_block_whose_states_leave_out_its_window_is_told_so(folder, monkeypatch):
    monkeypatch.setattr(Attention, "attended", property(lambda own: KeysAndValues(own.num_kv_heads, own.head_size)))
    with pytest.raises(Exception, match=r"window=11, but its states are .*window=None"):
        ask(LLM(folder, **OPTIONS, kernels="reference"), {"prompt_token_ids": PROMPTS[1]})


def attend_in(*layers):
    return lambda self, x, step: [self.attend(layer, x, step) for layer in layers]


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        (attend_in(0, 2, 3), "did not scan in layer 1"),
        (attend_in(3), "shares the keys of layer 0: attend after it"),
        (lambda self, x, step: step.attend(1, x, x, x), r"layers \[0, 2, 3\], so it cannot attend in layer 1"),
        (lambda self, x, step: step.attend(0, x.view(-1, 4, 8), None, None), "gave no keys"),
        (lambda self, x, step: step.scan(0, None, x), "cannot scan in layer 0"),
        (lambda self, x, step: step.scan(1, lambda x, state: (x, state[:, 1:]), x), "states of that size"),
        (lambda self, x, step: step.features(1), "no level 1"),
    ],
)
def test_a_module_that_misuses_its_step_is_told_so(folder, monkeypatch, layers, complaint):
    monkeypatch.setattr(motley.Module, "__call__", layers)
    with pytest.raises(Exception, match=complaint):
        LLM(folder, **OPTIONS, **MODULE).generate({"prompt_token_ids": PROMPTS[1]}, PARAMS, use_tqdm=False)
