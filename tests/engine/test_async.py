import asyncio
import string

import pytest

from omnizoo import AsyncEngineArgs, AsyncLLM, EngineError, InputError, RequestOutputKind

from .support import QWEN, about, ask, assert_holds_nothing, assert_same, greedy, picture

DELTA = RequestOutputKind.DELTA


@pytest.fixture(scope="module")
def engine():
    return AsyncLLM.from_engine_args(AsyncEngineArgs(model=QWEN.model, dtype="float32"))


async def collect(stream):
    return [output async for output in stream]


async def assert_idle(engine):
    assert_holds_nothing({m.name.removeprefix("vllm:"): m.value for m in await engine.get_metrics()})


def test_concurrent_streams_grow_to_the_offline_answer(engine, plain):
    prompts = [about(picture(seed)) for seed in range(3)]

    async def main():
        return await asyncio.gather(*(collect(engine.generate(prompt, greedy())) for prompt in prompts))

    for outputs, prompt in zip(asyncio.run(main()), prompts, strict=True):
        assert [len(output.outputs[0].token_ids) for output in outputs] == list(range(1, 9))
        assert [output.finished for output in outputs] == [False] * 7 + [True]
        assert_same(outputs[-1], ask(plain, prompt))


@pytest.mark.parametrize("seed", range(4))
def test_deltas_never_split_a_character(engine, seed):
    tokenizer = engine.get_tokenizer()
    byte_tokens = tokenizer.encode("é中" + " a")
    assert len(byte_tokens) > 4
    params = greedy(200, temperature=2, seed=seed, allowed_token_ids=byte_tokens, output_kind=DELTA)
    deltas = [output.outputs[0] for output in asyncio.run(collect(engine.generate("Go", params)))]
    text = "".join(delta.text for delta in deltas)
    assert text == tokenizer.decode([token for delta in deltas for token in delta.token_ids])
    assert set(text) - set(string.printable) - {"\ufffd"}


def test_a_stream_never_shows_the_start_of_a_stop_string(engine, plain):
    letters = {"temperature": 2, "seed": 0, "allowed_token_ids": engine.get_tokenizer().encode("q")}
    letters["allowed_token_ids"] += engine.get_tokenizer().encode("z")
    whole = ask(plain, "Go", greedy(40, **letters)).outputs[0].text
    outputs = asyncio.run(collect(engine.generate("Go", greedy(40, stop=whole[20:28], output_kind=DELTA, **letters))))
    assert "".join(output.outputs[0].text for output in outputs) == whole[: whole.index(whole[20:28])]


def test_chat_streams_several_answers(engine, plain):
    messages, options = [{"role": "user", "content": "Hello"}], {"n": 2, "temperature": 1, "seed": 1}
    outputs = asyncio.run(collect(engine.chat(messages, greedy(output_kind=DELTA, **options))))
    for wanted in plain.chat(messages, greedy(**options))[0].outputs:
        deltas = [delta for output in outputs for delta in output.outputs if delta.index == wanted.index]
        assert "".join(delta.text for delta in deltas) == wanted.text
        assert [delta.finish_reason for delta in deltas] == [None] * 7 + ["length"]


@pytest.mark.parametrize("how", ["abort", "close", "cancel"])
def test_an_abandoned_request_frees_everything(engine, how):
    async def main():
        stream = engine.generate(about(picture(0)), greedy(None), "mine")
        await anext(stream)
        with pytest.raises(InputError, match="already running"):
            await anext(engine.generate("Go", greedy(), "mine"))
        if how == "abort":
            await engine.abort("mine")
            assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"
        elif how == "close":
            await stream.aclose()
        else:
            task = asyncio.create_task(collect(stream))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        await assert_idle(engine)

    asyncio.run(main())


def test_shutdown_fails_streams_instead_of_leaving_them_waiting():
    engine = AsyncLLM(QWEN.model, dtype="float32")

    async def main():
        stream = engine.generate("Go", greedy(None))
        await anext(stream)
        engine.shutdown()
        for doomed in (stream, engine.generate("Go")):
            with pytest.raises(EngineError, match="shut down"):
                await collect(doomed)

    asyncio.run(main())
    assert engine.errored
