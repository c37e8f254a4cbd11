"""Sliding windows and spans that see ahead: outputs depend only on the request, and prefixes are computed once."""

import asyncio
import json
import os
import random
from functools import cache

import pytest
import torch

from conformance import BACK_ENDS
from gpu.pretend import PretendedGpu
from omnizoo import LLM, AsyncEngineArgs, AsyncLLM, EngineArgs, InputError
from omnizoo.cli import main
from omnizoo.model.decoder import Decoder
from omnizoo.plugin import register_plugin
from omnizoo.startup.config import configure

from . import sliding
from .masked_models import END_ID, MASKS, PAGE, WINDOW, MaskedModel
from .support import (
    ask,
    assert_holds_nothing,
    chosen_logprobs,
    failing_every,
    greedy,
    metrics,
    num_shared,
    picture,
    running_ahead,
    user,
)

THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
PICTURES = [picture(0, 45, 2), picture(1, 45, 2), picture(2, 7, 3), picture(3, 64, 1), picture(4, 1, 2)]
WINDOWED = ["mixed", "sliding", "recurrent"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    register_plugin("sliding", sliding)
    yield cache(lambda name: MaskedModel(tmp_path_factory.mktemp(name), MASKS[name]))
    register_plugin("sliding", None)


@pytest.fixture
def steps(monkeypatch):
    """The arrays of each."""
    run, seen = Decoder.__call__, []

    def step(self, batch, cache):
        seen.append(batch.arrays)
        return run(self, batch, cache)

    monkeypatch.setattr(Decoder, "__call__", step)
    return seen


def sizes(steps):
    return [len(step["token_ids"]) for step in steps]


def words(count, seed=0):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(2, 90), k=count))


def prompt_of(*parts):
    text = " ".join(part if isinstance(part, str) else "<image>" for part in parts)
    return {"prompt": text, "multi_modal_data": {"image": [part for part in parts if not isinstance(part, str)]}}


def pictures_of(prompt):
    return prompt["multi_modal_data"]["image"]


def plan_of(folder, **options):
    return configure(EngineArgs(str(folder), dtype="float32", **options), needs_weights=False).plan


def cache_bytes(name, tokens, window_tokens):
    layers = [window_tokens if "window" in mask else tokens for mask in MASKS[name] if mask is not None]
    return sum(layers) * 2 * 2 * 16 * 4  # keys and values, heads, their size, float32


def assert_all_free(llm):
    assert_holds_nothing(figures := metrics(llm))
    assert not figures.get("recurrent_state_usage_perc")


@pytest.mark.parametrize(
    ("name", "kernels"), [(name, kernels) for name in MASKS for kernels in BACK_ENDS if THOROUGH or kernels == "cpu"]
)
def test_masks_are_the_oracles(models, name, kernels):
    """The spans lie side by side, and are longer than the window, the budget and what is scored at once."""
    prompts = [
        prompt_of(words(9), PICTURES[0], PICTURES[2], words(30), PICTURES[3]),
        prompt_of(picture(5, 150, 1), words(3)),
        prompt_of(words(70)),
    ]
    with models(name).llm(kernels=kernels, max_num_batched_tokens=13) as llm:
        for params in (greedy(20, prompt_logprobs=0), greedy(20)):
            for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
                models(name).assert_right(output, pictures_of(prompt))
                assert output.num_cached_tokens > 0 or params.prompt_logprobs is not None


def random_request(rng):
    """Of few parts, so that requests often share prefixes."""
    parts = rng.choices([*PICTURES, words(3), words(16, 1), words(50, 2), words(20, 3) + " <end>"], k=rng.randint(1, 3))
    options = {"temperature": rng.choice([0, 0.9]), "seed": rng.randrange(3), "n": rng.choice([1, 1, 3])}
    params = greedy(rng.choice([1, 5, 40]), prompt_logprobs=rng.choice([None, None, 0]), **options)
    return prompt_of(*rng.choice([(), (words(40, 4),)]), *parts), params


def exactly(output):
    return [(answer.token_ids, chosen_logprobs(answer)) for answer in output.outputs], output.prompt_logprobs


@pytest.fixture(scope="module")
def plain(models):
    return cache(lambda name: models(name).llm(max_num_seqs=1, max_num_batched_tokens=512, enable_prefix_caching=False))


@pytest.mark.parametrize("seed", range(200 if THOROUGH else 2 * len(MASKS)))
def test_any_engine_gives_what_a_plain_one_gives_bit_for_bit(models, plain, steps, seed):
    rng, name = random.Random(seed), [*MASKS][seed % len(MASKS)]
    prompts, params = map(list, zip(*(random_request(rng) for _ in range(rng.randint(2, 6))), strict=True))
    expected = [ask(plain(name), prompt, own) for prompt, own in zip(prompts, params, strict=True)]
    budget, room = rng.choice([3, 16, 37, 64]), rng.choice([(352, 112), (352, 112), (512, 192), (4096, 4096)])
    options = {"max_num_batched_tokens": budget, "max_num_seqs": 5, "max_model_len": 352}
    options |= {"kv_cache_memory_bytes": cache_bytes(name, *room), "enable_prefix_caching": rng.random() < 0.8}
    if name == "recurrent":
        plan = plain(name).memory_plan
        options["state_memory_bytes"] = rng.choice([2, 6, 100]) * plan.state_bytes // plan.state_slots
    steps.clear()
    with (
        running_ahead(seed // len(MASKS) % 2),
        failing_every(rng.choice([2, 5, 10**6])),
        models(name).llm(**options) as llm,
    ):
        for _cold_then_warm in range(2):
            outputs = llm.generate(prompts, params, priority=[rng.randrange(2) for _ in prompts], use_tqdm=False)
            assert [*map(exactly, outputs)] == [*map(exactly, expected)]
            assert_all_free(llm)
    assert max(sizes(steps)) <= sliding.USUAL.width + min(budget, 5) - 1
    if name != "global":
        held = max(int(step["window_page_table"].count_nonzero(dim=1).max()) for step in steps)
        assert held <= (WINDOW + sliding.USUAL.width) // PAGE + 2


def test_a_step_launched_after_a_full_chunk_takes_no_window_page_beyond_the_plan(models, steps):
    with running_ahead(), models("sliding").llm(max_num_batched_tokens=64) as llm:
        models("sliding").assert_right(ask(llm, words(128), greedy(3)))
    assert sizes(steps) == [64, 64, 1, 1]
    assert max(int(step["window_page_table"].count_nonzero()) for step in steps) == (WINDOW + 64) // PAGE + 2


@pytest.mark.parametrize("name", WINDOWED)
def test_requests_that_outgrow_the_windows_pool_are_preempted_and_go_on_rightly(models, name):
    prompts = [prompt_of(words(5, seed), picture(seed, 9, 1)) for seed in range(4)]
    options = {"max_model_len": 512, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": cache_bytes(name, 512, 112)}
    with models(name).llm(**options) as llm:
        for prompt, output in zip(prompts, llm.generate(prompts, greedy(60), use_tqdm=False), strict=True):
            models(name).assert_right(output, pictures_of(prompt))
        assert metrics(llm)["num_preemptions"] > 0
        assert_all_free(llm)


def test_a_hit_within_a_span_needs_the_whole_picture_to_be_the_same(models):
    first = picture(0, 60, 1)
    (second := first.copy()).putpixel((59, 0), (0, 0, 0))
    with models("mixed").llm() as llm:
        for image, cached in [(first, 0), (second, 16), (first, 64)]:
            output = ask(llm, prompt_of(words(18), image))
            models("mixed").assert_right(output, [image])
            assert output.num_cached_tokens == cached


def test_spans_and_other_sequences_do_not_starve_each_other(models, steps):
    prompts = [prompt_of("w2"), prompt_of(picture(0, 40, 12)), prompt_of(words(20))]
    with models("mixed").llm(speculative_config=False, max_num_batched_tokens=16) as llm:
        stream, spans, short = llm.generate(prompts, [greedy(300), greedy(1), greedy(1)], use_tqdm=False)
    assert short.metrics.finished_time < spans.metrics.finished_time < stream.metrics.finished_time
    assert len(steps) == 300 and max(sizes(steps)) == 41


def test_a_span_beyond_the_plan_fails_alone_and_a_declared_one_is_planned_for(models):
    options = {"max_model_len": 512, "max_num_batched_tokens": 16, "max_num_seqs": 1}
    wide = prompt_of(picture(0, 200, 1))
    with models("mixed").llm(kv_cache_memory_bytes=cache_bytes("mixed", 512, 112), **options) as llm:
        with pytest.raises(InputError, match=r"200 of its tokens .* allows 64\. Lower this request's"):
            ask(llm, wide)
        models("mixed").assert_right(ask(llm, prompt_of(PICTURES[3])), [PICTURES[3]])
        assert_all_free(llm)
    folder, declared = models("mixed").folder, {"image": {"width": 200, "height": 1}}
    planned = plan_of(folder, limit_mm_per_prompt=declared, **options)
    as_budget = plan_of(folder, **options | {"max_num_batched_tokens": 200})
    assert plan_of(folder, **options).decoder_bytes < planned.decoder_bytes == as_budget.decoder_bytes
    assert planned.window_cache_tokens >= 200 + WINDOW


def test_spans_are_cut_where_no_layer_sees_ahead(models, steps):
    with models("mixed").llm(hf_overrides={"masks": [{}] * 3}, max_num_batched_tokens=16) as llm:
        ask(llm, prompt_of(PICTURES[3]), greedy(1))
    assert sizes(steps) == [16] * 4


def tight(models, name, **options):
    """Its windows' pool holds a running sequence and a few windows, far less than a long answer passes through."""
    options |= {"max_model_len": 1024, "max_num_batched_tokens": 32}
    llm = models(name).llm(kv_cache_memory_bytes=cache_bytes(name, 1024, 16 * PAGE), **options)
    assert llm.memory_plan.window_cache_tokens <= 16 * PAGE
    return llm


SYSTEM, LONG = {"role": "system", "content": words(70, 1)}, words(100, 2)
WORDY = {"allowed_token_ids": list(range(2, 90))}


@pytest.mark.parametrize("name", WINDOWED if THOROUGH else WINDOWED[:1])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([user(LONG, PICTURES[0], LONG)], [user(LONG, PICTURES[0], "w3 " + LONG)]),
        ([SYSTEM, user(LONG)], [SYSTEM, user("w3 " + LONG)]),
        ([SYSTEM, user(LONG)], [SYSTEM, user(LONG), {"role": "assistant", "content": "w4"}, user("w5")]),
    ],
    ids=["picture", "system-prompt", "next-turn"],
)
def test_after_a_long_answer_a_second_question_computes_only_its_own_tokens(models, name, first, second):
    with tight(models, name) as llm:
        (earlier,) = llm.chat(first, greedy(300, **WORDY), use_tqdm=False)
        (got,) = llm.chat(second, greedy(), use_tqdm=False)
    shared = num_shared(earlier.prompt_token_ids, got.prompt_token_ids)
    assert shared > 4 * PAGE and got.num_cached_tokens > shared - PAGE - 2
    models(name).assert_right(got, PICTURES[: len(got.items)])


@pytest.mark.parametrize("name", WINDOWED)
def test_the_end_of_an_answer_and_a_place_where_prompts_have_parted_are_kept(models, name):
    with tight(models, name) as llm:
        earlier = ask(llm, LONG, greedy(100, **WORDY))
        got = ask(llm, {"prompt_token_ids": [*earlier.prompt_token_ids, *earlier.outputs[0].token_ids, END_ID, 7]})
        assert got.num_cached_tokens == 192
        models(name).assert_right(got)
        prompts = [f"{words(70, 5)} {words(400, own)}" for own in range(3)]
        assert [ask(llm, prompt).num_cached_tokens for prompt in prompts] == [0, 0, 64]
        llm.reset_prefix_cache()
        assert ask(llm, prompts[2]).num_cached_tokens == 0


@pytest.mark.parametrize("length", [320, 329])
def test_n_answers_compute_a_long_prompt_once(models, steps, length):
    with tight(models, "mixed") as llm:
        models("mixed").assert_right(ask(llm, words(length), greedy(40, n=6, temperature=1, seed=0)))
    assert sum(sizes(steps)) <= length + 6 * (PAGE + 40)


@pytest.mark.parametrize("name", WINDOWED)
def test_a_session_computes_each_append_once(models, steps, name):
    parts = [LONG, PICTURES[0], PICTURES[3], *(f" {words(7 * count, count)} " for count in range(1, 9))]
    with tight(models, name, enable_prefix_caching=False) as llm, llm.session() as session:
        for part in parts:
            session.append(user(part))
        got = session.generate(greedy(2))
        assert sum(sizes(steps)) < len(got.prompt_token_ids) + len(parts) * 2 * PAGE
        assert_all_free(llm)
    models(name).assert_right(got, [PICTURES[0], PICTURES[3]])


def test_an_aborted_request_frees_its_windows(models):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(models("mixed").folder)))

    async def scenario():
        async for output in engine.generate(LONG, greedy(1900), "long"):
            await engine.abort("long")
            reason = output.outputs[0].finish_reason
        return reason, {metric.name.removeprefix("vllm:"): metric.value for metric in await engine.get_metrics()}

    reason, figures = asyncio.run(scenario())
    assert reason == "abort"
    assert_holds_nothing(figures)


@pytest.mark.skipif(not THOROUGH, reason="starts a worker; set OMNIZOO_TEST_ALL_CASES=1")
def test_two_ranks_keep_the_same_windows(models):
    prompts = [prompt_of(words(60, seed), PICTURES[seed], words(9)) for seed in range(2)]
    with models("mixed").llm(tensor_parallel_size=2, max_num_batched_tokens=32, max_num_seqs=2) as llm:
        for prompt, output in zip(prompts, llm.generate(prompts, greedy(20), use_tqdm=False), strict=True):
            models("mixed").assert_right(output, pictures_of(prompt))


@pytest.mark.parametrize("name", WINDOWED if THOROUGH else WINDOWED[:1])
def test_graphs_decode_through_windows_that_the_profile_run_has_shrunk(models, name, monkeypatch):
    prompts = [prompt_of(words(20 * seed + 5, seed), PICTURES[2]) for seed in range(3)]
    options = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 32, "memory": "64MiB"}
    model = models(name)
    with PretendedGpu().installed(monkeypatch) as gpu:
        planned, gpu.peak_bytes = plan_of(model.folder, **options), 8 << 20
        llm = model.llm(**options)
        outputs = llm.generate(prompts, greedy(18), use_tqdm=False)
    assert 4 in gpu.replayed and 0 < llm.memory_plan.window_cache_tokens < planned.window_cache_tokens
    for output in outputs:
        model.assert_right(output, [PICTURES[2]])


GEMMA_MASKS = [{} if (layer + 1) % 6 == 0 else {"window": 1024} for layer in range(34)]


@pytest.fixture
def like_gemma(models, tmp_path):
    """Gemma 3 4B's cache, and what full attention would take for 32,000 tokens."""
    config = json.loads((models("mixed").folder / "config.json").read_text())
    config |= {"num_hidden_layers": 34, "layer_types": ["full_attention"] * 34, "masks": GEMMA_MASKS}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
    config["rope_parameters"]["partial_rotary_factor"] = 1 / 32
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, 32000 * 34 * 2 * 4 * 256 * 2


def test_gemmas_cache_is_planned_at_under_a_quarter_of_full_attentions(like_gemma, capsys):
    folder, full_bytes = like_gemma

    def inspect(*flags):
        main(["inspect", str(folder), "--memory", "16GiB", "--dtype", "bfloat16", *flags])
        return capsys.readouterr().out

    flags = "--max-model-len", "32000", "--max-num-seqs", "1"
    plan = json.loads(inspect(*flags, "--json"))
    assert plan["window_cache_bytes"] == plan["window_cache_tokens"] * 29 * 4096
    assert plan["kv_cache_bytes"] == plan["kv_cache_tokens"] * 5 * 4096 + plan["window_cache_bytes"] < full_bytes / 4
    assert f"{plan['window_cache_tokens']:,} tokens in sliding windows" in inspect(*flags)
    assert (plan["sliding_window"], plan["whole_span"]) == (1024, None)
    given = json.loads(inspect("--kv-cache-memory-bytes", str(full_bytes // 4), "--json"))
    assert given["max_model_len"] > 32000 and given["kv_cache_bytes"] <= full_bytes / 4


def test_a_long_context_leaves_windows_for_many_sequences(like_gemma):
    plan = plan_of(like_gemma[0], memory="6GiB")
    assert 32000 < plan.max_model_len < 131072 and plan.window_cache_bytes > plan.kv_cache_bytes / 4


def test_gemmas_cache_touches_under_a_quarter_of_full_attentions(models, like_gemma, monkeypatch):
    """With the default context and ample memory. Only the pages are followed: nothing is computed."""
    (folder, full_bytes), touched = like_gemma, {"slots": set(), "window_slots": set()}

    def step(self, batch, cache):
        for name, slots in touched.items():
            slots.update(batch.arrays[name].tolist())
        return None, torch.zeros(len(batch.arrays["output_rows"]), 96)

    monkeypatch.setattr(Decoder, "__call__", step)
    monkeypatch.setattr(Decoder, "allocate_cache", lambda *_: None)
    options = {"tokenizer": str(models("mixed").folder), "load_format": "dummy", "dtype": "bfloat16"}
    with LLM(folder, memory="16GiB", **options) as llm:
        llm.chat([SYSTEM, user(words(31900))], greedy(30), use_tqdm=False)
    assert len(touched["slots"]) >= 32000
    assert (5 * len(touched["slots"]) + 29 * len(touched["window_slots"])) * 4096 < full_bytes / 4


def test_where_all_layers_slide_a_window_serves_the_whole_context(models):
    with models("sliding").llm(kv_cache_memory_bytes=cache_bytes("sliding", 0, 160), max_num_batched_tokens=64) as llm:
        assert llm.memory_plan.max_model_len == 2048
        models("sliding").assert_right(ask(llm, words(900), greedy(3)))
    with pytest.raises(InputError, match=r"kv_cache_memory_bytes=.* for 48 tokens"):
        plan_of(models("sliding").folder, kv_cache_memory_bytes=cache_bytes("sliding", 0, 48), max_model_len=100)


@pytest.mark.parametrize("name", WINDOWED)
def test_any_size_of_cache_holds_the_context_that_it_promises(models, name):
    for pages in (1, 3, 7, 8, 13, 40, 300):
        given = cache_bytes(name, pages * PAGE, pages * PAGE) + 100
        plan = plan_of(models(name).folder, kv_cache_memory_bytes=given, max_num_batched_tokens=16)
        assert plan.kv_cache_bytes == cache_bytes(name, plan.kv_cache_tokens, plan.window_cache_tokens) <= given
        assert plan.kv_cache_tokens >= plan.max_model_len >= min(pages * PAGE, 2048)
        assert plan.window_cache_tokens >= min(plan.max_model_len, WINDOW + sliding.USUAL.width + PAGE)
