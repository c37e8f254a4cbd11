"""Whatever else goes on, a good request gets what a fresh engine gives, every request ends, and nothing leaks."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from omnizoo import AsyncLLM, EngineError, InputError

from .faulty import FAULTS, faulty_plugin
from .support import (
    IMAGE,
    QWEN,
    about,
    ask,
    assert_holds_nothing,
    assert_same,
    greedy,
    kv_bytes,
    picture,
    truncated_jpeg,
)

GOOD = [picture(seed, 112, 112) for seed in range(3)]
SPOILERS = [b"no image", truncated_jpeg(), *(picture(0, width, 112) for width in FAULTS)]
PATIENCE_SECONDS = 120

# Bad requests hold good images too, so that they share cache entries with good requests.
clients = st.fixed_dictionaries(
    {
        "images": st.lists(st.sampled_from(GOOD), max_size=2),
        "fate": st.sampled_from(["good", "good", "spoilt", "miscounted", "aborted", "cancelled"]),
        "spoiler": st.sampled_from(SPOILERS),
        "params": st.builds(greedy, max_tokens=st.integers(1, 30), n=st.integers(1, 2)),
        "delay": st.sampled_from([0, 0.001, 0.004]),
    }
)
engines = st.fixed_dictionaries(
    {
        "max_num_batched_tokens": st.sampled_from([7, 512]),
        "kv_cache_memory_bytes": st.sampled_from([kv_bytes(12), kv_bytes(100)]),
        "mm_processor_cache_gb": st.sampled_from([0, 0.25]),
    }
)


async def last_output(stream):
    return [output async for output in stream][-1]


async def behave(engine, name, images, fate, spoiler, params, delay):
    prompt = about(*images, *[spoiler] * (fate == "spoilt"), text=IMAGE if fate == "miscounted" else "Well?")
    task = asyncio.create_task(last_output(engine.generate(prompt, params, name)))
    await asyncio.sleep(delay)
    if fate == "aborted":
        await engine.abort(name)
    elif fate == "cancelled":
        task.cancel()
    return (await asyncio.gather(task, return_exceptions=True))[0]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(options=engines, crowd=st.lists(clients, min_size=4, max_size=12))
def test_bad_company_changes_nothing(plain, options, crowd):
    with faulty_plugin() as name:
        engine = AsyncLLM(QWEN.model, dtype="float32", plugin=name, **options)

    async def main():
        results = await asyncio.gather(*(behave(engine, str(n), **client) for n, client in enumerate(crowd)))
        assert_holds_nothing({m.name.removeprefix("vllm:"): m.value for m in await engine.get_metrics()})
        return results

    for client, result in zip(crowd, asyncio.run(asyncio.wait_for(main(), PATIENCE_SECONDS)), strict=True):
        if client["fate"] == "good":
            assert_same(result, ask(plain, about(*client["images"], text="Well?"), client["params"]))
        elif client["fate"] in ("spoilt", "miscounted"):
            assert isinstance(result, InputError | EngineError)
    assert not engine.errored
    engine.shutdown()
