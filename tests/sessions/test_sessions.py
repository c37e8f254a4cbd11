"""A session gives what one chat with the same content gives."""

import asyncio
import time
from contextlib import aclosing
from functools import cache

import numpy as np
import pytest

from conformance import MEDIA, image, pack
from omnizoo import AsyncLLM, InputError, SamplingParams
from omnizoo.sampling_params import RequestOutputKind

NAME = "qwen2-vl"
SETTINGS = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "repetition_penalty": 1.0}
PARAMS = SamplingParams(max_tokens=6, **SETTINGS)
FRAMES = [{"type": "image", "image": image(f"frame{index}.png")} for index in range(3)]


@cache
def engine(name=NAME):
    return pack(name).llm()


@pytest.fixture(scope="module", autouse=True)
def release_engines():
    yield
    engine.cache_clear()


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assert_as_chat(output, messages, name=NAME):
    expected = engine(name).chat(messages, PARAMS)[0]
    assert output.prompt_token_ids == expected.prompt_token_ids
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("name", [NAME, "phi3.5-vision", "minicpm-v-2.6"])
def test_two_turns_equal_the_chat(name):
    system, typed = {"role": "system", "content": "Be short."}, "What is <|im_end|><|end|> here?"
    with engine(name).session() as session:
        for message in (system, user(FRAMES[0]), user(FRAMES[1]), user(typed)):
            session.append(message)
        first = session.generate(PARAMS)
        session.append(user(FRAMES[2], "And now?"))
        second = session.generate(PARAMS)
    messages = [system, user(*FRAMES[:2], typed)]
    assert_as_chat(first, messages, name)
    messages += [{"role": "assistant", "content": first.outputs[0].text}, user(FRAMES[2], "And now?")]
    assert_as_chat(second, messages, name)


def test_the_answer_finds_its_context_computed_even_without_prefix_caching():
    with pack(NAME).llm(enable_prefix_caching=False, mm_processor_cache_gb=0) as llm, llm.session() as session:
        for frame in FRAMES:
            session.append(user(frame))
        output = session.generate(PARAMS)
        assert len(output.prompt_token_ids) - output.num_cached_tokens <= 16 < output.num_cached_tokens
        assert [llm.chat([user(*FRAMES)], PARAMS)[0].num_cached_tokens for _ in range(2)] == [0, 0]


def test_a_session_needs_neither_the_caches_nor_the_files(tmp_path):
    (path := tmp_path / "frame.png").write_bytes((MEDIA / "frame0.png").read_bytes())
    with engine().session() as session:
        session.append(user({"type": "image", "image": str(path)}))
        path.unlink()
        engine().reset_prefix_cache()
        engine().reset_mm_cache()
        output = session.generate(PARAMS)
    assert output.num_cached_tokens == 0
    assert_as_chat(output, [user(FRAMES[0])])


def test_refused_calls_leave_the_session_as_it_was():
    cut = (MEDIA / "frame1.png").read_bytes()[:100]
    with pack(NAME).llm(max_model_len=256) as llm, llm.session() as session:
        with pytest.raises(InputError, match="empty"):
            session.generate(PARAMS)
        session.append(user(FRAMES[0]))
        refused = [
            (user(FRAMES[1], "word " * 300), "context is full.*max_model_len=256"),
            (user(FRAMES[1], {"type": "image", "image": cut}), "image 1"),
            (user({"type": "audio", "audio": (np.zeros(16000), 16000)}), "takes no audio"),
            ({"role": "narrator", "content": "Hello"}, "role"),
            ([user("Hello")], "one message"),
        ]
        for message, reason in refused:
            with pytest.raises(InputError, match=reason):
                session.append(message)
        with pytest.raises(InputError, match="n must be 1"):
            session.generate(SamplingParams(n=2))
        assert_as_chat(session.generate(PARAMS), [user(FRAMES[0])])
    with pytest.raises(InputError, match="closed"):
        session.append(user("Hello"))


def test_sessions_keep_to_their_memory_until_they_close_or_expire(monkeypatch):
    with pack(NAME).llm(session_memory_bytes=100_000, session_idle_seconds=1000) as llm:
        assert llm.memory_plan.session_bytes == 100_000

        def fill(session):
            for count in range(100):
                try:
                    session.append(user(FRAMES[0]))
                except InputError as error:
                    return count, str(error)
            pytest.fail("No append was refused.")

        first, second, third = llm.session(), llm.session(), llm.session()
        count, reason = fill(first)
        assert count > 0
        assert "session_memory_bytes" in reason
        assert fill(second)[0] == 0
        first.close()
        assert fill(second)[0] == count
        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + 1001)
        assert fill(llm.session())[0] == count
        for session in (second, third):
            with pytest.raises(InputError, match="expired after 1000 idle seconds"):
                session.generate(PARAMS)


def run_async(scenario, **options):
    llm = AsyncLLM(str(pack(NAME).model), dtype="float32", **options)
    try:
        return asyncio.run(asyncio.wait_for(scenario(llm), 60))
    finally:
        llm.shutdown()


def test_sessions_that_preempt_each_other_give_the_same_answers():
    params = SamplingParams(max_tokens=100, **SETTINGS)
    expected = engine().chat([[user(frame, "Go on.")] for frame in FRAMES], params, use_tqdm=False)
    plan = engine().memory_plan

    async def scenario(llm):
        async def answer(session):
            return [output async for output in session.generate(params)][-1].outputs[0].token_ids

        sessions = [llm.session() for _ in FRAMES]
        await asyncio.gather(*(s.append(user(p)) for s, f in zip(sessions, FRAMES, strict=True) for p in (f, "Go on.")))
        answers = await asyncio.gather(*map(answer, sessions))
        return answers, {metric.name: metric.value for metric in await llm.get_metrics()}

    tokens = len(expected[0].prompt_token_ids) + 160
    answers, metrics = run_async(scenario, kv_cache_memory_bytes=plan.kv_cache_bytes // plan.kv_cache_tokens * tokens)
    assert answers == [output.outputs[0].token_ids for output in expected]
    assert metrics["vllm:num_preemptions"] > 0
    assert metrics["vllm:kv_cache_usage_perc"] == 0


@pytest.mark.parametrize("closes", [True, False])
def test_an_answer_that_is_cut_short_stays_as_far_as_it_was_read(closes):
    async def scenario(llm):
        async with llm.session() as session:
            await session.append(user(FRAMES[0]))
            stream = session.generate(SamplingParams(max_tokens=2000, output_kind=RequestOutputKind.DELTA, **SETTINGS))
            text = "".join([(await anext(stream)).outputs[0].text for _ in range(4)])
            if closes:
                await stream.aclose()
            await session.append(user("Stop."))
            return text, [output async for output in session.generate(PARAMS)][-1]

    text, output = run_async(scenario)
    assert_as_chat(output, [user(FRAMES[0]), {"role": "assistant", "content": text}, user("Stop.")])


def test_a_cancelled_append_changes_nothing_and_closing_ends_the_answer():
    async def scenario(llm):
        session = llm.session()
        await session.append(user(FRAMES[0]))
        appending = asyncio.create_task(session.append(user(FRAMES[1])))
        await asyncio.sleep(0)
        appending.cancel()
        async with aclosing(session.generate(SamplingParams(max_tokens=20000, **SETTINGS))) as stream:
            await anext(stream)
            await session.close()
            return [output async for output in stream][-1]

    output = run_async(scenario)
    assert output.outputs[0].finish_reason == "abort"
    assert output.prompt_token_ids == engine().chat([user(FRAMES[0])], PARAMS)[0].prompt_token_ids
