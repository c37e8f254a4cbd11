"""Tiny random checkpoints of each architecture, and one real one, against transformers."""

import json

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from conformance import TOLERANCE, download
from omnizoo import LLM, CheckpointError, EngineArgs, InputError, SamplingParams
from omnizoo.cli import main
from omnizoo.plugin import ReasoningFormat, Rotary, TaggedParameters, ToolFormat
from omnizoo.startup.config import configure
from omnizoo.testing import check_plugin

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
SIZES = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]}
MODELS = {
    "Llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32},
    },
    "Mistral": {"head_dim": 16, "sliding_window": 9},
    "Qwen2": {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "Qwen3": {"head_dim": 16, "attention_bias": True},
    "Qwen3Moe": EXPERTS,
}
TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sea salty?"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]


def save_tokenizer(folder, template, added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_model(folder, name):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES, **MODELS[name], bos_token_id=256, eos_token_id=257)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        parameter.normal_(float(key.endswith("norm.weight")), 0.2)
    model.save_pretrained(folder)
    save_tokenizer(folder, TURNS)
    return model


def family_of(folder, **overrides):
    return configure(EngineArgs(model=str(folder), hf_overrides=overrides), needs_weights=False).family


def settings_only(folder, model_type, architecture, **more):
    config = SIZES | {"model_type": model_type, "architectures": [architecture]} | more
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_matches(model, output, tolerance):
    answer = output.outputs[0]
    with torch.no_grad():
        logits = model(torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])).logits
    best, tokens = logits[0, -len(answer.token_ids) :].log_softmax(-1).max(-1)
    assert list(answer.token_ids) == tokens.tolist()
    ours = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    assert ours == pytest.approx(best.tolist(), abs=tolerance)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("mixture"), "Qwen3Moe")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_matches_transformers(name, tmp_path):
    model = save_model(tmp_path, name)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | stale, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("norm_topk_prob", None)  # absent, it is false here and true in later Qwens
    (tmp_path / "config.json").write_text(json.dumps(config))
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=23) as llm:
        (output,) = llm.generate("The quick brown fox jumps over the lazy dog, twice", GREEDY, use_tqdm=False)
    assert_matches(model, output, 2e-4)


def test_smollm2_gives_transformers_tokens():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(folder, dtype="float32", max_model_len=256) as llm:
        (output,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=32, logprobs=0), use_tqdm=False)
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(folder)
    assert output.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert_matches(transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32), output, TOLERANCE)
    assert "Paris" in output.outputs[0].text and output.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"truncate": False, "beta_fast": 16, "beta_slow": 2},
        {"attention_factor": 0.9, "partial_rotary_factor": 0.5},
        {"mscale": 0.7, "mscale_all_dim": 1.1},
        {"factor": None},
    ],
)
def test_yarn_is_transformers(more):
    rope = YARN | {"original_max_position_embeddings": 32768, "rope_theta": 1e6} | more
    config = transformers.Qwen3Config(max_position_embeddings=65536, rope_parameters=dict(rope))
    frequencies, amplitude = transformers.ROPE_INIT_FUNCTIONS["yarn"](config)
    rotary = Rotary.from_config({"max_position_embeddings": 65536, "rope_scaling": rope}, 128)
    assert rotary.inverse_frequencies == pytest.approx(frequencies.tolist(), rel=1e-6, abs=0)
    assert rotary.amplitude == pytest.approx(amplitude)


def test_yarn_added_as_the_model_cards_say_extends_the_context(folder):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    decoder = family_of(folder, rope_scaling=yarn).decoder
    assert decoder.context_length == 1024 and decoder.rotary.amplitude > 1


@pytest.mark.parametrize(
    ("name", "more", "windows"),
    [
        ("Llama", {"sliding_window": 64}, [None, None]),
        ("Mistral", {"sliding_window": None}, [None, None]),
        ("Mistral", {"max_position_embeddings": 8192}, [4096, 4096]),
        ("Qwen2", {"sliding_window": 64, "max_window_layers": 1}, [None, None]),
        ("Qwen2", {"sliding_window": 64, "max_window_layers": 1, "use_sliding_window": True}, [None, 64]),
        (
            "Qwen3",
            {"sliding_window": 64, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2},
            [64, 64],
        ),
    ],
)
def test_each_architecture_reads_its_window_as_transformers_does(tmp_path, name, more, windows):
    decoder = family_of(settings_only(tmp_path, name.lower(), f"{name}ForCausalLM", **more)).decoder
    assert [attention.rule.window for attention, _ in decoder.expand_layers()] == windows


@pytest.mark.parametrize(
    ("model_type", "architecture", "more"),
    [
        ("llama", "LlavaLlamaForCausalLM", {}),
        ("llama", "LlamaForCausalLM", {"mm_vision_tower": "a tower"}),
        ("qwen2", "Qwen2ForRewardModel", {}),
        ("qwen2", "Qwen2ForCausalLM", {"is_causal": False}),
    ],
)
def test_other_models_under_these_types_are_not_claimed(tmp_path, model_type, architecture, more):
    with pytest.raises(CheckpointError, match=f"No installed plugin serves .*{architecture}"):
        family_of(settings_only(tmp_path, model_type, architecture, **more))


@pytest.mark.parametrize("template", [TURNS, "{{ bos_token }}" + TURNS])
def test_bos_is_where_transformers_puts_it(llm, folder, template):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    wanted = tokenizer.apply_chat_template(CHAT, chat_template=template, add_generation_prompt=True)["input_ids"]
    assert llm.generate("Salt", GREEDY, use_tqdm=False)[0].prompt_token_ids == tokenizer.encode("Salt")
    assert llm.chat(CHAT, GREEDY, chat_template=template, use_tqdm=False)[0].prompt_token_ids == wanted


def test_the_end_of_a_turn_stops_although_no_config_names_it(llm):
    (output,) = llm.chat(CHAT, SamplingParams(temperature=0, logit_bias={259: 100}), use_tqdm=False)
    assert (output.outputs[0].finish_reason, list(output.outputs[0].token_ids)) == ("stop", [259])


def test_a_base_model_generates_and_cannot_chat(tmp_path):
    save_tokenizer(settings_only(tmp_path, "llama", "LlamaForCausalLM"), None)
    llm = LLM(tmp_path, load_format="dummy")
    assert len(llm.generate("Salt", GREEDY, use_tqdm=False)[0].outputs[0].token_ids) == GREEDY.max_tokens
    with pytest.raises(InputError, match="no chat template"):
        llm.chat(CHAT)


@pytest.mark.parametrize(
    ("text", "added", "reasoning", "tools"),
    [
        ("", (), None, None),
        ("<think>\n", (), ReasoningFormat(), None),
        ("<tool_call>", ("<think>", "</think>"), ReasoningFormat(), ToolFormat()),
        ("<tool_call><function=f><parameter=p>", (), None, ToolFormat(parameters=TaggedParameters())),
    ],
)
def test_formats_follow_the_template_and_the_tokenizer(tmp_path, text, added, reasoning, tools):
    save_tokenizer(settings_only(tmp_path, "qwen3", "Qwen3ForCausalLM"), TURNS + text, added)
    found = family_of(tmp_path).prompt_format
    assert (found.reasoning_format, found.tool_format) == (reasoning, tools)


def test_a_template_with_calls_that_cannot_be_parsed_takes_no_tools(llm):
    own = "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}" + TURNS
    with pytest.raises(InputError, match="tool calls in a format without <tool_call>"):
        llm.chat(CHAT, GREEDY, tools=TOOLS, chat_template=own)
    assert llm.chat(CHAT, GREEDY, chat_template=own, use_tqdm=False)[0].finished


def test_a_picture_is_refused(llm):
    with pytest.raises(InputError, match=r"Qwen3-MoE.* image"):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (8, 8))}, "What is this?"]}])


def test_the_commands_and_the_contract(folder, capsys):
    assert main(["inspect", str(folder)]) == 0
    assert "Text only" in capsys.readouterr().out
    check_plugin(folder)
