"""Media wait for their part of the memory, take turns, and stop when their caller leaves."""

import asyncio
import base64
import io
import math
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnizoo import AsyncEngineArgs, AsyncLLM, InputError, LoRARequest
from omnizoo.engine.preparation import Preparation
from omnizoo.media.decoders.worker import NUM_PROCESSES, run_in_worker
from omnizoo.quota import Quota, capacity_for
from omnizoo.work import Work

from .support import QWEN, about, ask, assert_holds_nothing, assert_same, greedy, metrics, picture

SMALL = {"limit_mm_per_prompt": {"image": {"width": 112, "height": 112}, "video": 0}}


def saved(seed, side, form="PNG"):
    picture(seed, side, side).save(file := io.BytesIO(), form)
    return file.getvalue()


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 2), st.none() | st.integers(0, 20)), max_size=30))
def test_a_quota_is_never_exceeded_and_grants_everything_in_the_end(steps):
    quota, claims = Quota(800, slots=4), []
    for size, priority, leaver in steps:
        claims.append(quota.claim(size, priority))
        if leaver is not None:
            claims.pop(leaver % len(claims)).release()
        held = [claim.num_bytes for claim in claims if claim.granted.done()]
        assert sum(held) <= 800 and len(held) <= 4
    while claims:
        claims.remove(granted := next(claim for claim in claims if claim.granted.done()))
        granted.release()
    assert quota.claim(700).granted.done() and quota.claim(50).granted.done()


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(1, 50) | st.integers(1, 233), max_size=3), min_size=1, max_size=12), st.randoms())
def test_work_that_claims_in_steps_never_deadlocks(needs, random):
    quota, works, finished = Quota(800), [(steps, []) for steps in needs], 0
    while works:
        ready = [i for i, (_, claims) in enumerate(works) if all(claim.granted.done() for claim in claims)]
        assert ready
        steps, claims = works[index := random.choice(ready)]
        if steps and (claim := quota.claim_more(steps[0], sum(claim.num_bytes for claim in claims))):
            works[index] = steps[1:], [*claims, claim]
            continue
        finished += not steps
        for claim in works.pop(index)[1]:
            claim.release()
    assert finished


def test_small_claims_pass_large_ones_and_urgent_ones_come_first():
    quota = Quota(800)
    first, later, urgent, small = (quota.claim(*claim) for claim in [(700, 0), (700, 0), (700, -1), (50, 5)])
    assert [claim.granted.done() for claim in (later, urgent, small)] == [False, False, True]
    first.release()
    assert [claim.granted.done() for claim in (later, urgent)] == [False, True]


def test_large_pictures_are_decoded_in_turn_and_one_that_cannot_fit_is_refused(monkeypatch):
    prompts = [about(saved(seed, 1000)) for seed in range(4)]
    with QWEN.llm(**SMALL) as roomy:
        expected = roomy.generate(prompts, greedy(2), use_tqdm=False)
    prepare, now, most = Preparation._prepare, set(), []

    def counted(self, *arguments):
        now.add(self)
        try:
            return prepare(self, *arguments)
        finally:
            most.append(len(now))
            now.remove(self)

    monkeypatch.setattr(Preparation, "_prepare", counted)
    with QWEN.llm(media_memory_bytes=capacity_for(14 << 20), **SMALL) as llm:
        with pytest.raises(InputError, match=r"2000x2000 takes .* media_memory_bytes"):
            ask(llm, about(saved(0, 2000, "JPEG")))
        for got, wanted in zip(llm.generate(prompts, greedy(2), use_tqdm=False), expected, strict=True):
            assert_same(got, wanted)
        assert_holds_nothing(metrics(llm))
    assert most == [1] * 4


def test_without_a_limit_only_the_machine_s_memory_refuses_an_item(monkeypatch):
    large = picture(0, 2000, 2000)
    monkeypatch.setattr("omnizoo.startup.planner._MOST_BUDGET", 1)
    monkeypatch.setattr("omnizoo.startup.planner.MEDIA_BYTES", 1)
    monkeypatch.setattr("omnizoo.startup.budgets.usable_bytes", lambda *_: 64 << 20)
    with QWEN.llm(**SMALL) as llm:
        assert llm.memory_plan.media_bytes < 3 * 2000 * 2000
        large.save(file := io.BytesIO(), "BMP")
        assert_same(ask(llm, about(large)), ask(llm, about(file.getvalue())))
        with pytest.raises(InputError, match="this machine had 64 free"):
            ask(llm, about(large.resize((6000, 6000), 0)))


def test_a_session_hashes_no_picture_that_cannot_fit(monkeypatch):
    monkeypatch.setattr("omnizoo.media.images._GivenImage.load", lambda _: pytest.fail("It was decoded."))
    with QWEN.llm(media_memory_bytes=1 << 20, **SMALL) as llm, pytest.raises(InputError, match="media_memory_bytes"):
        llm.session().append({"role": "user", "content": [{"type": "image", "image": picture(0, 1000, 1000)}]})


def test_a_data_url_beyond_the_budget_waits_on_disk(plain, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data, seen = saved(0, 112), []
    prepare = Preparation._prepare
    monkeypatch.setattr(Preparation, "_prepare", lambda *given: seen.extend(tmp_path.iterdir()) or prepare(*given))
    with QWEN.llm(request_memory_bytes=1000) as llm:
        got = ask(llm, about("data:;base64," + base64.b64encode(data).decode()))
    assert len(seen) == 1
    assert_same(got, ask(plain, about(data)))


def test_a_small_request_does_not_wait_for_an_earlier_one_of_many_pages(llm):
    pages = about(*(picture(seed, 280, 280) for seed in range(24)))
    long, short = llm.generate([pages, about(picture(99))], greedy(1), use_tqdm=False)
    waited = short.metrics.finished_time - long.metrics.first_scheduled_time
    assert waited < long.metrics.finished_time - short.metrics.finished_time


def test_a_leaver_s_other_items_are_never_decoded(monkeypatch):
    prepare, started, left, decoded = Preparation._prepare, threading.Event(), threading.Event(), []

    def held(self, *arguments):
        decoded.append(self)
        started.set()
        left.wait(60)
        return prepare(self, *arguments)

    async def main(engine):
        stream = engine.generate(about(*(picture(seed) for seed in range(20))), greedy())
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.to_thread(started.wait, 60)
        waiting.cancel()
        await asyncio.wait([waiting])
        figures = await engine.get_metrics()
        left.set()
        assert [output async for output in engine.generate("Go", greedy(2))][-1].finished
        assert_holds_nothing({metric.name.removeprefix("vllm:"): metric.value for metric in figures})

    monkeypatch.setattr(Preparation, "_prepare", held)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=QWEN.model, dtype="float32"))
    asyncio.run(main(engine))
    engine.shutdown()
    assert 1 <= len(decoded) <= 3


def test_leaving_ends_decoders_that_run_and_those_that_wait():
    works = [Work() for _ in range(2 * NUM_PROCESSES)]
    with ThreadPoolExecutor(len(works)) as pool:
        calls = [pool.submit(work.run, lambda: run_in_worker(time.sleep, 600, seconds=600)) for work in works]
        time.sleep(0.2)
        for work in works:
            work.cancel()
        assert all(isinstance(call.exception(60), CancelledError) for call in calls)
    assert run_in_worker(abs, -1, seconds=60) == 1


def test_adapters_make_room_for_each_other_and_one_that_cannot_fit_is_refused(plain):
    adapters = [LoRARequest(name, 1, QWEN.model / "adapters" / name) for name in QWEN.adapters]
    listed = (QWEN.json(f"adapters/{name}/tensors.json")["tensors"].values() for name in QWEN.adapters)
    sizes = [4 * sum(math.prod(tensor["shape"]) for tensor in tensors) for tensors in listed]
    with QWEN.llm(lora_memory_bytes=max(sizes), language_model_only=True) as llm:
        assert llm.memory_plan.adapter_bytes == max(sizes)
        with pytest.raises(InputError, match="in a call of its own"):
            llm.generate(["Go"] * len(adapters), lora_request=adapters)
        for adapter in adapters * 2:
            assert_same(ask(llm, "Go", lora_request=adapter), ask(plain, "Go", lora_request=adapter))
    with QWEN.llm(lora_memory_bytes=min(sizes) - 1) as llm, pytest.raises(InputError, match="lora_memory_bytes"):
        ask(llm, "Go", lora_request=adapters[0])


def test_without_a_limit_one_call_takes_any_adapters(plain, monkeypatch):
    adapters = [LoRARequest(name, 1, QWEN.model / "adapters" / name) for name in QWEN.adapters]
    monkeypatch.setattr("omnizoo.model.loading.adapter._FLOAT_BYTES", 1 << 30)
    with QWEN.llm(language_model_only=True) as llm:
        outputs = llm.generate(["Go"] * len(adapters), greedy(), lora_request=adapters, use_tqdm=False)
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_same(output, ask(plain, "Go", lora_request=adapter))
