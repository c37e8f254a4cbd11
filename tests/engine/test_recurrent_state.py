"""A recurrent model's outputs depend on nothing but its request, and it computes a shared prefix once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance import pack, published
from omnizoo import EngineArgs, InputError
from omnizoo.startup.config import configure

from .support import (
    about,
    ask,
    assert_holds_nothing,
    assert_same,
    chosen_logprobs,
    failing_every,
    greedy,
    metrics,
    num_shared,
    picture,
    running_ahead,
    user,
)

HYBRID = pack("qwen3.5-moe")
SMALL = {"mm_processor_kwargs": {"min_pixels": 4096, "max_pixels": 200 * 200}}
PICTURES = [picture(0, 192, 160), picture(1, 96, 96)]
PAGE = 16


@pytest.fixture(scope="module")
def oracle():
    return HYBRID.llm(max_num_seqs=1, max_num_batched_tokens=4096, enable_prefix_caching=False, **SMALL)


@pytest.fixture(scope="module")
def shared():
    return HYBRID.llm(max_num_batched_tokens=512, **SMALL)


@pytest.fixture
def hybrid(shared):
    shared.reset_prefix_cache()
    yield shared
    assert_holds_no_slot(shared)


def assert_holds_no_slot(llm):
    assert_holds_nothing(figures := metrics(llm))
    assert figures["recurrent_state_usage_perc"] == 0


def room(oracle, pages, slots):
    plan = oracle.memory_plan
    return {
        "kv_cache_memory_bytes": pages * PAGE * plan.kv_cache_bytes // plan.kv_cache_tokens,
        "state_memory_bytes": slots * plan.state_bytes // plan.state_slots,
    }


# Few choices, so that requests often share prefixes.
requests = st.tuples(
    st.builds(
        lambda images, words: about(*(PICTURES[index] for index in images), text=" ".join(words)),
        st.lists(st.integers(0, 1), max_size=2),
        st.lists(st.sampled_from(["one red door<|im_end|>", "two", "the quick brown fox"]), max_size=4),
    ),
    st.builds(
        greedy,
        max_tokens=st.integers(1, 36),
        temperature=st.sampled_from([0, 0.9]),
        seed=st.integers(0, 3),
        n=st.integers(1, 3),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    ),
    st.integers(0, 1),
)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    batch=st.lists(requests, min_size=2, max_size=5),
    chunk=st.sampled_from([3, 16, 37, 512]),
    pages=st.sampled_from([11, 100]),
    slots=st.sampled_from([2, 3, 6, 9, 100]),
    period=st.sampled_from([2, 5, 10**6]),
    caching=st.sampled_from([True, True, False]),
    ahead=st.booleans(),
)
def test_any_engine_gives_what_a_plain_one_gives_bit_for_bit(
    oracle, batch, chunk, pages, slots, period, caching, ahead
):
    expected = [ask(oracle, prompt, params) for prompt, params, _ in batch]
    prompts, params, priorities = map(list, zip(*batch, strict=True))
    options = {"max_num_batched_tokens": chunk, "enable_prefix_caching": caching, **room(oracle, pages, slots)}
    with running_ahead(ahead), failing_every(period), HYBRID.llm(**options, **SMALL) as llm:
        for _cold_then_warm in range(2):
            outputs = llm.generate(prompts, params, priority=priorities, use_tqdm=False)
            for got, wanted in zip(outputs, expected, strict=True):
                assert_same(got, wanted)
                assert [*map(chosen_logprobs, got.outputs)] == [*map(chosen_logprobs, wanted.outputs)]
                assert got.prompt_logprobs == wanted.prompt_logprobs
            assert_holds_no_slot(llm)


@pytest.mark.parametrize(("caching", "kernels"), [(True, "cpu"), (False, "cpu"), (True, "reference")])
def test_preempted_requests_go_on_rightly(oracle, caching, kernels):
    prompts, params = [about(picture(seed, 64, 64), text="Well?") for seed in range(3)], greedy(40)
    sizes = {**room(oracle, 7, 20), "speculative_config": {"method": "mtp"}}  # the oracle's pages hold the head's keys
    with HYBRID.llm(enable_prefix_caching=caching, kernels=kernels, **sizes, **SMALL) as llm:
        for got, prompt in zip(llm.generate(prompts, params, use_tqdm=False), prompts, strict=True):
            assert_same(got, ask(oracle, prompt, params))
        assert metrics(llm)["num_preemptions"] > 0
        assert_holds_no_slot(llm)


SYSTEM = {"role": "system", "content": "Be brief, and mind what you say. " * 8}
LONG = "And what do you make of that, all things considered? " * 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([user(PICTURES[0], LONG)], [user(PICTURES[0], "Why? " + LONG)]),
        ([SYSTEM, user(LONG)], [SYSTEM, user("Why? " + LONG)]),
        ([SYSTEM, user(LONG)], [SYSTEM, user(LONG), {"role": "assistant", "content": "Little."}, user("Why?")]),
    ],
    ids=["picture", "system-prompt", "next-turn"],
)
def test_a_second_question_computes_only_its_own_tokens(hybrid, oracle, first, second):
    (earlier,), (got,) = (hybrid.chat(chat, greedy(40), use_tqdm=False) for chat in (first, second))
    shared = num_shared(earlier.prompt_token_ids, got.prompt_token_ids)
    assert shared > 2 * PAGE and got.num_cached_tokens > shared - 2 * PAGE
    assert_same(got, oracle.chat(second, greedy(40), use_tqdm=False)[0])


def test_with_few_slots_waiting_requests_still_find_the_shared_prompt(oracle):
    chats = [[SYSTEM, user(f"{number}? " + LONG)] for number in range(8)]
    with HYBRID.llm(**room(oracle, 200, 6), **SMALL) as llm:
        _, *others = llm.chat(chats, greedy(20), use_tqdm=False)
        assert min(output.num_cached_tokens for output in others) > 2 * PAGE
        assert_holds_no_slot(llm)


def test_a_second_question_about_a_long_text_computes_only_its_end(hybrid):
    first, second = ({"prompt_token_ids": [*range(100, 500), *[own] * 20]} for own in (1, 2))
    assert [ask(hybrid, prompt).num_cached_tokens for prompt in (first, second)] == [0, 288]


def test_the_end_of_an_answer_is_kept(hybrid, oracle):
    earlier = ask(hybrid, LONG, greedy(70, allowed_token_ids=list(range(100, 200))))
    seen = [*earlier.prompt_token_ids, *earlier.outputs[0].token_ids]
    got = ask(hybrid, prompt := {"prompt_token_ids": [*seen, 7, 8, 9]})
    assert got.num_cached_tokens == (len(seen) - 1) // PAGE * PAGE
    assert_same(got, ask(oracle, prompt))


def test_where_two_prompts_have_parted_a_third_goes_on(hybrid):
    prompts = [{"prompt_token_ids": [*range(100, 170), *[own] * 40]} for own in (1, 2, 3)]
    assert [ask(hybrid, prompt).num_cached_tokens for prompt in prompts] == [0, 0, 64]
    hybrid.reset_prefix_cache()
    assert ask(hybrid, prompts[0]).num_cached_tokens == 0


def test_n_answers_compute_their_prompt_once_and_snapshots_cost_no_step(hybrid, steps):
    (output,) = hybrid.chat([SYSTEM, user(PICTURES[0], LONG)], greedy(1, n=4, temperature=1), use_tqdm=False)
    assert steps[0] == len(output.prompt_token_ids) and sum(steps[1:]) <= 3 * PAGE


def test_a_session_computes_each_append_once(oracle, steps):
    parts = [LONG, PICTURES[0], *(f" And then {'more ' * count}" for count in range(12))]
    with HYBRID.llm(enable_prefix_caching=False, **SMALL) as llm, llm.session() as session:
        for part in parts:
            session.append(user(part))
        got = session.generate(greedy(1))
        assert sum(steps) < len(got.prompt_token_ids) + len(parts) * 3 * PAGE
        assert_holds_no_slot(llm)
    assert_same(got, oracle.chat([user(*parts)], greedy(1), use_tqdm=False)[0])


def test_the_plan_counts_the_states(oracle):
    text = HYBRID.json("files/config.json")["text_config"]
    keys, values = (text[f"linear_num_{kind}_heads"] * text[f"linear_{kind}_head_dim"] for kind in ("key", "value"))
    layer = values * text["linear_key_head_dim"] + (text["linear_conv_kernel_dim"] - 1) * (2 * keys + values)
    plan = oracle.memory_plan
    assert plan.state_bytes == plan.state_slots * 4 * layer * text["layer_types"].count("linear_attention")
    with pytest.raises(InputError, match="state_memory_bytes"):
        HYBRID.llm(**room(oracle, 20, 1))


def test_a_long_context_leaves_room_for_snapshots():
    plan = configure(EngineArgs(str(published("qwen3.5")), memory="6GiB"), needs_weights=False).plan
    assert plan.max_model_len < 262144 and plan.state_slots >= 32
