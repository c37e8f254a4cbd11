"""A family with its own decoder module, against transformers on a tiny random checkpoint."""

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from conformance import BACK_ENDS
from omnizoo import LLM, EngineArgs, InputError, SamplingParams
from omnizoo.plugin import register_plugin
from omnizoo.startup.config import configure

from . import neox

VOCABULARY = 96
PAGE_BYTES = 16 * 2 * 2 * 64 * 4  # tokens, keys and values, layers, width, float32
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0, prompt_logprobs=0)
PROMPTS = [[(7 * i * i + length) % VOCABULARY for i in range(length)] for length in (1, 19, 37, 50)]


@pytest.fixture(scope="module")
def oracle():
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=VOCABULARY, max_position_embeddings=96, **sizes))
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(float(name.endswith("norm.weight")), 0.15)
    return model.eval()


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("neox")
    oracle.save_pretrained(folder)
    Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")).save(str(folder / "tokenizer.json"))
    register_plugin("neox", neox)
    yield str(folder)
    register_plugin("neox", None)


def generate(llm, params=GREEDY):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False)


def scores(oracle, output):
    """Our log-probability of each token that has one, transformers', and its best in each place."""
    answer = output.outputs[0]
    tokens = [*output.prompt_token_ids, *answer.token_ids]
    steps = [*(output.prompt_logprobs or [])[1:], *answer.logprobs]
    scored = tokens[-len(steps) :]
    table = oracle(torch.tensor([tokens[:-1]])).logits[0, -len(steps) :].log_softmax(-1)
    ours = torch.tensor([step[token].logprob for step, token in zip(steps, scored, strict=True)])
    return ours, table[range(len(scored)), scored], table.argmax(-1).tolist()


def assert_matches(oracle, outputs):
    for output in outputs:
        ours, theirs, best = scores(oracle, output)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)
        assert list(output.outputs[0].token_ids) == best[-GREEDY.max_tokens :]


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_a_chunked_batch_matches_transformers(oracle, folder, kernels):
    assert_matches(oracle, generate(LLM(folder, dtype="float32", kernels=kernels, max_num_batched_tokens=13)))


def test_cached_prefixes_and_preemption_change_nothing(oracle, folder):
    params = SamplingParams(temperature=0, max_tokens=GREEDY.max_tokens, ignore_eos=True, logprobs=0)
    roomy = LLM(folder, dtype="float32")
    generate(roomy, params)
    assert_matches(oracle, again := generate(roomy, params))
    assert again[-1].num_cached_tokens == 48
    tight = LLM(folder, dtype="float32", kv_cache_memory_bytes=8 * PAGE_BYTES)
    assert_matches(oracle, generate(tight, params))
    assert {metric.name: metric.value for metric in tight.get_metrics()}["vllm:num_preemptions"] > 0


def test_a_module_for_1_0_gets_the_configs_window_but_caps_its_own_logits(oracle, folder):
    def windowed(tokens):
        everything = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool)
        return oracle(tokens, attention_mask=everything.tril().triu(-6))

    keys = {"sliding_window": 7, "final_logit_softcapping": 1.0}
    assert_matches(windowed, generate(LLM(folder, dtype="float32", hf_overrides=keys, max_num_batched_tokens=13)))


def test_int8_rounds_the_modules_weights(oracle, folder):
    ours, theirs, _ = scores(oracle, generate(LLM(folder, dtype="float32", quantization="int8"))[-1])
    assert 1e-3 < (ours - theirs).abs().mean() < 0.1


def test_the_memory_plan_counts_the_modules_weights(oracle, folder):
    plan = configure(EngineArgs(folder, dtype="float32")).plan
    assert plan.weight_bytes == pytest.approx(4 * oracle.num_parameters(), rel=0.01)


def test_tensor_parallelism_is_refused(folder):
    with pytest.raises(InputError, match=r"GPT-NeoX has a decoder module.*tensor_parallel_size=1"):
        LLM(folder, tensor_parallel_size=2)


def test_cuda_graphs_are_switched_off(folder):
    args = EngineArgs(folder, device="cuda:0", memory="1GiB")
    assert configure(args).args.enforce_eager
    assert not args.enforce_eager


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        (lambda self, x, step: self.layers[0](x, step), "did not attend in layer 1"),
        (lambda self, x, step: [self.layers[0](x, step) for _ in "12"], "cannot attend in layer 0"),
        (lambda self, x, step: step.attend(0, x, x, x), r"queries of \[\d+, 64\]"),
    ],
)
def test_a_module_that_misuses_attention_is_told_so(folder, monkeypatch, layers, complaint):
    monkeypatch.setattr(neox.NeoX, "__call__", layers)
    with pytest.raises(Exception, match=complaint):
        generate(LLM(folder, dtype="float32"))


@pytest.mark.parametrize("given", [None, True])
def test_it_is_fed_drafts_only_if_those_are_asked_for(oracle, folder, given):
    with LLM(folder, dtype="float32", speculative_config=given) as llm:
        outputs = generate(llm)
    assert_matches(oracle, outputs)
    assert any(
        output.outputs[0].num_accepted_tokens + output.outputs[0].num_rejected_tokens for output in outputs
    ) == bool(given)
