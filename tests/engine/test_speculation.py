"""Drafts change no token and no log-probability, and they do save steps."""

import asyncio
import os
import random
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest

from conformance import pack
from omnizoo import LLM, AsyncLLM, EngineArgs, InputError, LoRARequest, RequestOutputKind, SamplingParams
from omnizoo.engine import drafter
from omnizoo.engine.lookup import Lookup
from omnizoo.engine.proposer import Draft, ForcedTokens
from omnizoo.model.decoder import Decoder
from omnizoo.plugin import register_plugin
from omnizoo.startup.config import configure
from prompt.test_pages import pdf_saying
from sampling.scripted import HELLO, wanting

from . import sliding
from .masked_models import MASKS, MaskedModel
from .support import QWEN, about, ask, assert_holds_nothing, failing_every, greedy, kv_bytes, metrics, picture, user
from .test_windows_and_spans import PICTURES, cache_bytes, prompt_of, words
from .tiny_whisper import hearing, sound, write_whisper

THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
OFF, ON = {"speculative_config": False}, {"speculative_config": True}
ADAPTERS = [None, None, *(LoRARequest(name, 1, QWEN.model / "adapters" / name) for name in QWEN.adapters)]
SCHEMA = {"properties": {"is_it_so": {"type": "boolean"}, "how_many": {"type": "integer"}}, "required": ["is_it_so"]}
OPTIONS = [
    {"temperature": 0.9},
    {"temperature": 1.2, "top_k": 5, "top_p": 0.8, "min_p": 0.01},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 2, "bad_words": ["the", "e e"]},
    {"stop": ["e", "in"], "min_tokens": 6},
    {"stop_token_ids": list(range(0, 300, 7)), "min_tokens": 9},
    {"structured_outputs": {"regex": "[a-d ]{9}, and so on: [0-9]{6}"}, "ignore_eos": False},
    {"repetition_detection": {"max_pattern_size": 3, "min_count": 3}},
    {"n": 3, "temperature": 0.7},
    {"prompt_logprobs": 1},
    {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}, "ignore_eos": False, "temperature": 1},
]


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    register_plugin("sliding", sliding)
    yield cache(lambda name: MaskedModel(tmp_path_factory.mktemp(name), MASKS[name]))
    register_plugin("sliding", None)


@pytest.fixture(scope="module")
def undrafted():
    return QWEN.llm(**OFF)


@pytest.fixture(scope="module")
def drafting():
    return QWEN.llm()


@contextmanager
def foreseeing(outputs, seed=0):
    """Drafts are these answers with a mistake now and then, and run on past their end. Rows seem to cost nothing."""
    rng, known = random.Random(seed), [o.prompt_token_ids + a.token_ids for o in outputs for a in o.outputs]

    def draft(tokens, count):
        rest = next((each[len(tokens) :] for each in known if each[: len(tokens)] == tokens), [])
        guesses = [token if rng.random() < 0.8 else 3 for token in [*rest, 3, 3][: min(count, rng.randint(1, 20))]]
        return Draft(guesses, [0.9] * len(guesses))

    def propose(self, wanted):
        return {sequence: draft(sequence.token_ids, count) for sequence, count in wanted.items()}

    with mock.patch.object(Lookup, "propose", propose), mock.patch.object(drafter, "_row_cost", lambda config: 0):
        yield


def exactly(outputs):
    return [(output.outputs, output.prompt_logprobs, output.warnings) for output in outputs]


def assert_both_kinds_of_guess(llm):
    assert_holds_nothing(figures := metrics(llm))
    assert not figures.get("recurrent_state_usage_perc") and not figures.get("cross_cache_usage_perc")
    assert 0 < figures["spec_decode_num_accepted_tokens"] < figures["spec_decode_num_draft_tokens"]


def assert_drafts_change_nothing(start, run):
    with start(**OFF) as llm:
        expected = run(llm)
    with foreseeing(expected), start(**ON) as llm:
        assert exactly(run(llm)) == exactly(expected)
        assert_both_kinds_of_guess(llm)


@pytest.mark.parametrize("seed", range(200 if THOROUGH else 5))
def test_any_options_adapters_and_engine(undrafted, seed):
    rng = random.Random(seed)
    prompts = [about(*[picture(0)] * rng.randrange(2), text=rng.choice(["Well?", "And then?"])) for _ in range(4)]
    own = [OPTIONS[(4 * seed + index) % len(OPTIONS)] | rng.choice([{}, *OPTIONS[:4]]) for index in range(4)]
    params = [greedy(rng.randint(20, 40), seed=rng.randrange(3), logprobs=2, **each) for each in own]
    adapters = rng.choices(ADAPTERS, k=4)
    expected = undrafted.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    options = {"max_num_batched_tokens": rng.choice([9, 37, 512]), "enable_prefix_caching": rng.random() < 0.8}
    options["kv_cache_memory_bytes"] = kv_bytes(rng.choice([9, 100]))
    with foreseeing(expected, seed), failing_every(rng.choice([3, 10**6])), QWEN.llm(**ON, **options) as llm:
        for _cold_then_warm in range(2):
            assert exactly(llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)) == exactly(expected)
        assert_both_kinds_of_guess(llm)


@pytest.mark.parametrize("seed", range(200 if THOROUGH else 4))
def test_windows_and_recurrent_state_roll_back_and_later_prompts_go_on_from_them(masked, seed):
    rng, name = random.Random(seed), ["recurrent", "mixed", "recurrent", "sliding"][seed % 4]
    prompts = [prompt_of(words(rng.randint(1, 40), seed), *rng.sample(PICTURES, rng.randrange(2))) for _ in range(3)]
    wordy = {"temperature": 0.9, "allowed_token_ids": list(range(2, 90))}
    params = [greedy(rng.randint(30, 70), seed=index, n=rng.choice([1, 2]), **wordy) for index in range(3)]

    def run(llm):
        outputs = llm.generate(prompts, params, use_tqdm=False)
        longer = [
            p | {"prompt": f"{p['prompt']} {o.outputs[0].text} w7"} for p, o in zip(prompts, outputs, strict=True)
        ]
        return outputs + llm.generate(longer, greedy(4), use_tqdm=False)

    with masked(name).llm(**OFF) as llm:
        expected, plan = run(llm), llm.memory_plan
    options = {"max_num_batched_tokens": rng.choice([16, 64]), "max_num_seqs": 5, "max_model_len": 352}
    options["kv_cache_memory_bytes"] = cache_bytes(name, *rng.choice([(352, 128), (4096, 4096)]))
    if plan.state_slots:
        options["state_memory_bytes"] = rng.choice([12, 100]) * plan.state_bytes // plan.state_slots
    with foreseeing(expected, seed), failing_every(rng.choice([3, 10**6])), masked(name).llm(**ON, **options) as llm:
        assert exactly(run(llm)) == exactly(expected)
        assert_both_kinds_of_guess(llm)


def test_a_session(masked):
    def run(llm):
        with llm.session() as session:
            turns = ((session.append(user(part)), session.generate(params)) for part in (words(20), PICTURES[0], "w3"))
            return [output for _, output in turns]

    params = greedy(30, allowed_token_ids=list(range(2, 90)))
    assert_drafts_change_nothing(masked("recurrent").llm, run)


def test_cross_attention_up_to_the_end_of_the_context(tmp_path):
    write_whisper(tmp_path, seconds=1)
    prompts = [hearing(sound(seed)) for seed in range(2)]
    assert_drafts_change_nothing(
        lambda **options: LLM(tmp_path, dtype="float32", max_model_len=48, **options),
        lambda llm: llm.generate(prompts, greedy(None), use_tqdm=False),
    )


def test_no_draft_crosses_to_the_other_rotary_table():
    short = {"hf_overrides": {"original_max_position_embeddings": 32}, "language_model_only": True}
    prompts = [{"prompt_token_ids": list(range(5, stop))} for stop in (15, 22, 30, 35)]
    assert_drafts_change_nothing(
        lambda **options: pack("phi3.5-vision").llm(**short, **options),
        lambda llm: llm.generate(prompts, greedy(30), use_tqdm=False),
    )


def test_thoughts_close_at_their_budget():
    form = {"structured_outputs": {"choice": ["yes, it is", "no, it is not"]}, "ignore_eos": False}
    params = [greedy(30, thinking_token_budget=5), greedy(30, thinking_token_budget=9, **form)]

    def run(llm):
        outputs = llm.chat([HELLO] * 2, params, chat_template_kwargs={"enable_thinking": True}, use_tqdm=False)
        assert [output.outputs[0].num_reasoning_tokens for output in outputs] == [5, 9]
        return outputs

    assert_drafts_change_nothing(lambda **options: pack("qwen3.5").llm(language_model_only=True, **options), run)


@pytest.mark.skipif(not THOROUGH, reason="It starts four processes.")
def test_two_ranks():
    assert_drafts_change_nothing(
        lambda **options: pack("qwen3.5").llm(tensor_parallel_size=2, language_model_only=True, **options),
        lambda llm: llm.generate(["One", "and two"], greedy(30), use_tqdm=False),
    )


def test_a_draft_takes_no_page_that_a_sequence_needs(undrafted):
    """These end with the cache exactly full."""
    prompts = [{"prompt_token_ids": [token] * 9} for token in (5, 6, 7)]
    params = [greedy(length) for length in (40, 24, 24)]
    expected = undrafted.generate(prompts, params, use_tqdm=False)
    with foreseeing(expected), QWEN.llm(kv_cache_memory_bytes=kv_bytes(7), **ON) as llm:
        assert exactly(llm.generate(prompts, params, use_tqdm=False)) == exactly(expected)
        assert metrics(llm)["num_preemptions"] == 0
        assert_both_kinds_of_guess(llm)


def test_a_step_that_fails_only_with_its_draft_fails_no_request(undrafted, monkeypatch):
    expected, run = [ask(undrafted, "Hello", greedy(20))], Decoder.__call__

    def step(self, batch, cache):
        hidden, logits = run(self, batch, cache)
        return hidden, logits if len(logits) == 1 else logits * float("nan")

    monkeypatch.setattr(Decoder, "__call__", step)
    with foreseeing(expected), QWEN.llm(**ON) as llm:
        assert exactly([ask(llm, "Hello", greedy(20))]) == exactly(expected)


@pytest.mark.parametrize("method", ["propose", "follow"])
def test_a_proposer_that_fails_stops_nothing_and_the_others_go_on(undrafted, monkeypatch, method):
    expected = [ask(undrafted, "Hello", greedy(20))]
    monkeypatch.setattr(ForcedTokens, method, failing := mock.Mock(side_effect=RuntimeError("broken")))
    with foreseeing(expected), QWEN.llm(**ON) as llm:
        assert exactly([ask(llm, "Hello", greedy(20))]) == exactly(expected)
        assert_both_kinds_of_guess(llm)
    assert failing.call_count == 1


@pytest.mark.parametrize(("ranks", "given", "drafts"), [(2, None, True), (4, None, False), (4, True, True)])
def test_more_than_two_ranks_draft_only_if_asked(ranks, given, drafts):
    four = {"hf_overrides": {"num_attention_heads": 4, "num_key_value_heads": 4, "rope_scaling": None}}
    options = {"load_format": "dummy", "tensor_parallel_size": ranks, "speculative_config": given}
    args = EngineArgs(pack("phi3.5-vision").model, **four, **options)
    assert bool(configure(args).args.speculation) == drafts


def said(llm, prompt="w1", length=80, **options):
    """By a model with a token for each word."""
    return ask(llm, prompt, greedy(length, temperature=2, seed=0, allowed_token_ids=list(range(2, 90)), **options))


@pytest.fixture(scope="module")
def wordy(masked):
    return masked("global").llm(**ON)


def test_a_prediction_saves_steps_even_where_it_differs(wordy, steps):
    right = (expected := said(wordy)).outputs[0].text.split()
    edited = " ".join([*right[:20], "w1", "w1", *right[20:50], *right[55:]])
    for prediction in (edited, {"type": "content", "content": [{"type": "text", "text": edited}]}):
        steps.clear()
        (answer,) = said(wordy, prediction=prediction).outputs
        assert [answer] == expected.outputs and answer.num_rejected_tokens > 0
        assert len(steps) == 80 - answer.num_accepted_tokens < 25


def test_drafts_that_keep_failing_cost_under_three_percent(wordy, steps):
    """Each word of the answer is in the prediction, followed by a wrong one. A row is reckoned at 13% of a step."""
    right = said(wordy, length=400).outputs[0].text.split()
    steps.clear()
    said(wordy, length=400, prediction=" w1 ".join(right))
    assert 0 < 0.13 * (sum(steps) - len(steps)) < 0.03 * len(steps)


def test_a_full_batch_drafts_less_than_a_sequence_alone(wordy):
    guess = " ".join(word if index % 4 else "w1" for index, word in enumerate(said(wordy).outputs[0].text.split()))
    params = greedy(80, temperature=2, seed=0, allowed_token_ids=list(range(2, 90)), prediction=guess)
    alone, crowded = (wordy.generate(["w1"] * count, params, use_tqdm=False)[0].outputs[0] for count in (1, 32))
    assert alone == crowded and crowded.num_rejected_tokens < alone.num_rejected_tokens / 4


TEXT = "Quick brown foxes jump, vexed by my lazy dog."


@pytest.mark.parametrize(
    ("prompt", "answer", "options"),
    [
        (f"Say it again: {TEXT}", TEXT, {}),
        ("Say it thrice.", TEXT * 3, {}),
        ("Say it.", TEXT, {"structured_outputs": {"choice": [TEXT]}}),
    ],
    ids=["prompt", "answer", "grammar"],
)
def test_other_sources_of_drafts(drafting, steps, prompt, answer, options):
    with wanting(answer, vocabulary="qwen2-vl"):
        (got,) = ask(drafting, prompt, SamplingParams(temperature=0, max_tokens=200, **options)).outputs
    assert got.text == answer and len(steps) < 0.55 * len(got.token_ids)


def test_a_pages_own_text_is_drafted_from_and_never_seen(drafting, steps):
    def convert(text_layer):
        steps.clear()
        page = {"type": "image", "image": pdf_saying(text_layer)}
        with wanting(TEXT, vocabulary="qwen2-vl"):
            (output,) = drafting.chat([{"role": "user", "content": [page]}], params, use_tqdm=False)
        assert output.outputs[0].text == TEXT
        return output.prompt_token_ids, len(steps)

    params = SamplingParams(temperature=0, max_tokens=200)
    (prompt, num_steps), (other_prompt, other_steps) = convert(TEXT.replace(", ", ",\n")), convert("Something else")
    assert prompt == other_prompt and num_steps < other_steps / 2


def test_a_stream_of_deltas_counts_each_drafted_token_once(masked, wordy):
    options = {"prediction": said(wordy).outputs[0].text.replace("w3", "w4"), "temperature": 2, "seed": 0}
    params = greedy(80, allowed_token_ids=list(range(2, 90)), output_kind=RequestOutputKind.DELTA, **options)
    engine = AsyncLLM(masked("global").folder, dtype="float32", **ON)

    async def stream():
        return [output.outputs[0] async for output in engine.generate("w1", params, "one")]

    deltas, (whole,) = asyncio.run(stream()), ask(wordy, "w1", params).outputs
    engine.shutdown()
    assert "".join(delta.text for delta in deltas) == whole.text
    assert sum(delta.num_accepted_tokens for delta in deltas) == whole.num_accepted_tokens > 0
    assert sum(delta.num_rejected_tokens for delta in deltas) == whole.num_rejected_tokens > 0


def test_what_bounds_drafts_and_what_turns_them_off(masked, wordy, steps):
    prediction = said(wordy).outputs[0].text
    ngram = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 4}}
    for options, most in ({}, 16), (ngram, 3), (OFF, 1), ({"kernels": "reference"}, 1):
        with masked("global").llm(**options) as llm:
            steps.clear()
            said(llm, prediction=prediction)
        assert max(steps) == most


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle"}, '"ngram" or "mtp"'),
        ({"model": "some/small-model", "num_speculative_tokens": 3}, "no model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "at least 1"),
        ({"num_speculative_token": 2}, "Did you mean 'num_speculative_tokens'"),
        ("ngram", "must be a dict"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        EngineArgs("any", speculative_config=config)


@pytest.mark.parametrize("prediction", [{"content": "Hi"}, {"type": "content", "content": [{"text": 1}]}, 7])
def test_a_malformed_prediction_is_refused(prediction):
    with pytest.raises(InputError, match="prediction must be"):
        SamplingParams(prediction=prediction)
