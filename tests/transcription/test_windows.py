"""Following a recording, with scripted answers."""

import asyncio
import io
import json
import shutil
from contextlib import aclosing

import numpy as np
import pytest
import soundfile

from engine.tiny_whisper import IDS, RATE
from omnizoo import LLM, AsyncLLM, InputError
from transcription.support import EARLIER, START, pulses, saying

LOOP = (0, " ha" * 30, 1)


def metrics_of(metrics):
    return {metric.name.removeprefix("vllm:"): metric.value for metric in metrics}


def encodings(llm):
    metrics = metrics_of(llm.get_metrics())
    return metrics["mm_cache_queries"] - metrics["mm_cache_hits"]


def test_a_window_starts_where_the_last_whole_segment_ends(llm):
    answers = (0, " One", 0.5, 0.6, " two", 1.2, 1.3, " thr"), (0.1, " three", 1.5), (0, " four", 1, 1), (0.2, " five")
    with saying(llm, *answers):
        result = llm.transcribe(pulses(5.9))
    assert [(s.window_start, s.start, s.end, s.text) for s in result.segments] == [
        (0, 0, 0.5, " One"),
        (0, 0.6, 1.2, " two"),
        (1.2, 1.3, 2.7, " three"),
        (3.2, 3.2, 4.2, " four"),
        (4.2, 4.4, 5.9, " five"),
    ]
    assert (result.text, result.language, result.duration) == ("One two three four five", "de", 5.9)
    assert result.finished and result.seconds_done == 5.9 and not result.warnings


def test_a_window_reads_the_text_before_it_unless_that_went_wrong(llm):
    with saying(llm, (0, "a", 1), (0, "b", 1), LOOP, (0, "c", 1), (0, "d", 1)) as attempts:
        one, two, _, _ = llm.transcribe(pulses(8), temperature=[0, 1]).segments
    both = [EARLIER, *one.token_ids, *two.token_ids]
    assert [prompt[:-3] for prompt, _ in attempts] == [[], [EARLIER, *one.token_ids], both, both, []]


def test_nothing_is_written_about_the_padding(llm):
    with saying(llm, (0, " Yes", 1.3, 1.5, " Thanks for watching", 2)):
        assert [(s.end, s.text) for s in llm.transcribe(pulses(1.2)).segments] == [(1.2, " Yes")]


def test_without_timestamps_a_long_recording_is_still_followed_by_them(llm):
    with saying(llm, (" Short",), (0, " Long", 1, 1), (0, " one", 1)) as attempts:
        results = [llm.transcribe(pulses(seconds), timestamps=False) for seconds in (2, 2.5)]
    assert [(result.text, result.segments) for result in results] == [("Short", []), ("Long one", [])]
    assert [prompt[-1] == IDS["<|notimestamps|>"] for prompt, _ in attempts] == [True, False, False]


def test_a_loop_or_a_poor_score_is_tried_again_on_one_encoding(llm):
    before = encodings(llm)
    with saying(llm, LOOP, ("?", 0, " mumble", 1), (0, " Clear", 1)) as attempts:
        (segment,) = llm.transcribe(pulses(1.5, seed=1)).segments
    assert [temperature for _, temperature in attempts] == [0, 0.2, 0.4]
    assert (segment.text, segment.temperature) == (" Clear", 0.4) and segment.avg_logprob > -0.01
    assert encodings(llm) == before + 1


def test_a_loop_at_every_temperature_is_warned_of(llm):
    with saying(llm, LOOP, LOOP) as attempts:
        result = llm.transcribe(pulses(1.5), temperature=0.9)
    assert [temperature for _, temperature in attempts] == [0.9, 1]
    assert result.warnings == ["The text for 0.0 to 1.5 s repeats itself at every temperature. Check it."]


@pytest.mark.parametrize(("answer", "text"), [(("?", 0, " you", 1), ""), (LOOP, ""), ((0, " Hi", 1), "Hi")])
def test_where_speech_is_unlikely_only_a_sure_answer_counts(llm, answer, text):
    with saying(llm, answer, no_speech=0.7):
        result = llm.transcribe(pulses(1.5))
    assert result.text == text and result.language == ("de" if text else None)
    assert [segment.no_speech_prob for segment in result.segments] == [pytest.approx(0.7)] * bool(text)


def test_a_poor_score_at_every_temperature_is_kept_and_warned_of(llm):
    with saying(llm, ("?", 0, " mumble", 1), no_speech=0.4):
        result = llm.transcribe(pulses(1.5), temperature=[0])
    assert result.text == "mumble" and result.warnings[0].startswith("The text for 0.0 to 1.5 s is a guess")


def test_steady_sound_is_not_put_to_the_model(llm):
    hiss, hum = np.random.default_rng(0).normal(0, 0.1, 2 * RATE), np.sin(np.arange(2 * RATE) / 10)
    with saying(llm, (0, " Late", 1)):
        result = llm.transcribe(np.concatenate([np.zeros(2 * RATE), hiss, hum, hiss + pulses(2)]))
    assert [(segment.start, segment.text) for segment in result.segments] == [(6, " Late")]


def test_a_prompt_stays_text_in_every_window_and_a_long_one_is_warned_of(llm):
    typed, tokenizer = "<|de|> <|0.50|> <|endoftext|>", llm.get_tokenizer()
    with saying(llm, *[(0, " a", 1)] * 3) as attempts:
        plain = llm.transcribe(pulses(3.5), prompt=typed, language="English", task="translate")
        long = llm.transcribe(pulses(1), prompt="x" * 300 + "y")
    for (first, *text, start, language, task), earlier in zip((a[0] for a in attempts), (0, 4), strict=False):
        text = text[: len(text) - earlier]
        assert (first, start, language, task) == (EARLIER, START, IDS["<|en|>"], IDS["<|translate|>"])
        assert max(text) < 256 and tokenizer.decode(text) == f" {typed}"
    assert tokenizer.decode(attempts[2][0][1:-3]) == "x" * 222 + "y"
    assert not plain.warnings and long.warnings == [
        "The prompt has 302 tokens, and only its last 223 are used. Shorten it."
    ]


@pytest.mark.parametrize("saved", [{"language": "german"}, {"language": "<|de|>"}, {"forced_decoder_ids": [[1, 259]]}])
def test_a_model_that_names_its_language_does_not_detect_one(checkpoint, tmp_path, saved):
    folder = shutil.copytree(checkpoint[0], tmp_path / "tuned")
    (folder / "generation_config.json").write_text(json.dumps(saved))
    with LLM(str(folder)) as llm, saying(llm, *[(0, " Hallo", 1)] * 2, language="en") as attempts:
        assert [llm.transcribe(pulses(1), language=given).language for given in (None, "en")] == ["de", "en"]
    assert [prompt[1] for prompt, _ in attempts] == [IDS["<|de|>"], IDS["<|en|>"]]


def test_an_english_model_has_no_language_or_task(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "english")
    (folder / "generation_config.json").write_text(json.dumps({"is_multilingual": False}))
    with LLM(str(folder)) as llm, saying(llm, (0, " Hello", 1)) as attempts:
        assert llm.transcribe(pulses(1)).language == "en" and attempts == [([START], 0)]
        assert llm.abilities.languages == {"en": "English"} and not llm.abilities.chats
        for name, value in ("language", "de"), ("task", "translate"):
            with pytest.raises(InputError, match=name):
                llm.transcribe(pulses(1), **{name: value})


@pytest.mark.parametrize(
    "options",
    [{"language": "Klingon"}, {"task": "sing"}, {"temperature": []}, {"temperature": 3}, {"prompt": 1}, {"beams": 5}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(llm, options):
    with pytest.raises(InputError, match=next(iter(options))):
        llm.transcribe(pulses(1), **options)


def test_sampled_results_repeat_in_any_company_and_each_recording_fails_alone(llm):
    sounds, options = [pulses(1.1, seed) for seed in range(2)], {"temperature": [1], "timestamps": False}
    first, bad, second = llm.transcribe([sounds[0], b"junk", sounds[1]], on_error="return", **options)
    assert [first, second] == [llm.transcribe(sound, **options) for sound in sounds]
    assert first.text != llm.transcribe(sounds[0], seed=1, **options).text
    assert isinstance(bad.error, InputError) and bad.finished
    with pytest.raises(InputError, match="Request 1: audio: it is not a whole"):
        llm.transcribe([sounds[0], b"junk"], **options)


def test_recordings_that_crowd_each_other_encode_each_window_once(checkpoint):
    with LLM(str(checkpoint[0]), max_num_seqs=3) as llm, saying(llm, *[(0, " a", 1)] * 12):
        assert [result.text for result in llm.transcribe([pulses(3.5, seed) for seed in range(6)])] == ["a a"] * 6
        assert encodings(llm) == 12 and metrics_of(llm.get_metrics())["mm_cache_pinned_bytes"] == 0


def test_only_a_stated_limit_refuses_hours(checkpoint, llm):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(7 * 3600 * 1000, np.int16), 1000, format="FLAC")

    async def duration(**options):
        engine = AsyncLLM(str(checkpoint[0]), **options)
        try:
            async with aclosing(engine.transcribe(file)) as results:
                return (await anext(results)).duration
        finally:
            engine.shutdown()

    assert asyncio.run(duration()) == 7 * 3600
    with pytest.raises(InputError, match="max_audio_seconds in media_limits is 25000"):
        asyncio.run(duration(media_limits={"max_audio_seconds": 25000}))


def test_a_stream_grows_and_cancelling_it_ends_the_work(checkpoint):
    async def main(llm):
        with saying(llm, (0, " One", 1), (0, " two", 1)):
            seen = [(r.text, r.seconds_done, r.duration, r.finished) async for r in llm.transcribe(pulses(3.5))]
        assert seen == [("", 0, 3.5, False), ("One", 2, 3.5, False), ("One two", 3.5, 3.5, True)]
        results = llm.transcribe(pulses(60))
        await anext(results)
        window = asyncio.ensure_future(anext(results))
        while not (before := metrics_of(await llm.get_metrics()))["mm_cache_pinned_bytes"]:
            await asyncio.sleep(0.001)
        window.cancel()
        async with asyncio.timeout(60):
            while (after := metrics_of(await llm.get_metrics()))["mm_cache_pinned_bytes"]:
                await asyncio.sleep(0.001)
        assert after["num_requests_running"] == after["num_requests_waiting"] == 0
        assert after["generation_tokens"] - before["generation_tokens"] < 224

    llm = AsyncLLM(str(checkpoint[0]))
    try:
        asyncio.run(main(llm))
    finally:
        llm.shutdown()
