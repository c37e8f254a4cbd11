"""Speech against the authors' waveforms, and as part of a request."""

import asyncio
import json
import threading
from contextlib import aclosing
from functools import cache

import numpy as np
import pytest
import torch

from conformance import ROOT, Case, pack
from conformance.checkpoint import build
from omnizoo import LLM, AsyncLLM, EngineError, InputError, SamplingParams
from omnizoo.sampling_params import RequestOutputKind
from omnizoo_minicpm.omni.speech_decoder import Segment
from omnizoo_minicpm.omni.waveform import Vocos

PACK = ROOT / "minicpm-o-2.6-speech"
CASES = {fields["name"]: Case(None, fields) for fields in json.loads((PACK / "speech.json").read_text("utf-8"))}
HELLO = [{"role": "user", "content": "Say hello."}]
BOTH = ["text", "audio"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(PACK, tmp_path_factory.mktemp("speech") / "model")


@pytest.fixture(scope="module")
def llm(model):
    with LLM(str(model), dtype="float32", max_num_batched_tokens=61) as engine:
        yield engine


@pytest.fixture(scope="module")
def streaming(model):
    engine = AsyncLLM(str(model), dtype="float32")
    yield engine
    engine.shutdown()


@cache
def word_ids():
    vocabulary = json.loads((PACK / "files/vocab.json").read_text("utf-8"))
    return [number for token, number in vocabulary.items() if token[0] == "Ġ" and token[1:].isalpha()]


def words(count, **more):
    return SamplingParams(temperature=0, max_tokens=count, allowed_token_ids=word_ids(), **more)


def assert_waveform(samples, wanted):
    assert (samples.dtype, len(samples)) == (np.float32, wanted["samples"])
    np.testing.assert_allclose(samples[::1000], wanted["every_1000th"], atol=1e-3)
    np.testing.assert_allclose([samples.mean(), samples.std()], [wanted["mean"], wanted["std"]], atol=1e-3)


def speaker(llm, case):
    return llm._front._voices._loaded()(torch.tensor(case.fields["speaker_hidden_state"]), 0, 0)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_text_sounds_as_the_authors_say_it_also_after_a_prefix_hit(llm, case):
    for _ in range(2):
        audio = llm.speak(case.fields["text"], case.messages, temperature=0)
        assert audio.sample_rate == 24000
        assert_waveform(audio.samples, case.fields["waveform"])


@pytest.fixture
def brief(monkeypatch):
    """Random weights may otherwise speak for 44 s."""
    monkeypatch.setattr("omnizoo_minicpm.omni.speech_decoder.MOST_FRAMES", 35)


def test_a_prefix_hit_stops_before_the_voice(llm, brief):
    def run(text, **more):
        return llm.chat([{"role": "user", "content": text}], words(2), cache_salt="voice", **more)[0]

    header = {"mm_processor_kwargs": {"use_tts_template": True}}
    text = next(
        text
        for text in ("x" + "!x" * count + end for count in range(9, 30) for end in ("", "!"))
        if llm.count_tokens([{"role": "user", "content": text}], **header) % 16 == 1
    )
    first, second = run(text, modalities=BOTH), run(text, modalities=BOTH)
    assert 0 < second.num_cached_tokens == run(text, **header).num_cached_tokens - 16
    np.testing.assert_allclose(second.outputs[0].audio.samples, first.outputs[0].audio.samples, atol=1e-3)


def test_a_text_in_pieces_gives_the_authors_streamed_waveform(llm):
    case = CASES["voice-prompt"]
    streamed, own = case.fields["streamed"], speaker(llm, case)
    early = [piece for text in streamed["text_pieces"] for piece in own.add(text)]
    assert len(early[0]) == streamed["chunk_samples"][0]
    assert_waveform(torch.cat([*early, *own.finish()]).numpy(), streamed["waveform"])


def test_the_reference_kernels_speak_alike(model):
    case = CASES["short-chinese"]
    with LLM(str(model), dtype="float32", kernels="reference") as llm:
        assert_waveform(llm.speak(case.fields["text"], case.messages, temperature=0).samples, case.fields["waveform"])


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("sentence", ["we are walking to the café. ", "we are walking and "])
@pytest.mark.parametrize("stops_early", [False, True])
def test_every_token_of_a_long_text_is_read(llm, monkeypatch, in_pieces, sentence, stops_early):
    own, text, read = speaker(llm, CASES["short-chinese"]), sentence * 50, []
    config, tokenizer = own._config, own._stages.tokenizer

    def step(segment, token_ids):
        seen = token_ids[segment.num_read : config.visible_text(len(segment.frames))]
        read.extend(seen)
        segment.num_read += len(seen)
        segment.frames.append([0, 0, 0, 0])
        segment.is_finished = config.text_eos_token_id in seen or (stops_early and len(segment.frames) == 60)

    monkeypatch.setattr(Segment, "step", step)
    monkeypatch.setattr(type(own._stages), "samples", lambda _, frames: torch.zeros(512 * len(frames)))
    if in_pieces:
        for start in range(0, len(text), 7):
            list(own.add(text[start : start + 7]))
    list(own.finish() if in_pieces else own.say(text))
    wanted = tokenizer.encode(text, add_special_tokens=False).ids
    assert len(wanted) > 300
    assert [token for token in read if token != config.text_eos_token_id] == wanted


def test_drafts_do_not_change_the_sound(llm, brief):
    plain = llm.chat(HELLO, words(8), modalities=BOTH)[0].outputs[0]
    drafted = llm.chat(HELLO, words(8, prediction=plain.text), modalities=BOTH)[0].outputs[0]
    assert drafted.text == plain.text and drafted.num_accepted_tokens > plain.num_accepted_tokens
    np.testing.assert_allclose(drafted.audio.samples, plain.audio.samples, atol=1e-3)


def test_a_stream_of_deltas_adds_up_to_the_whole_answer(llm, streaming, brief):
    async def run():
        params = words(8, output_kind=RequestOutputKind.DELTA, prompt_logprobs=0)
        return [output async for output in streaming.chat(HELLO, params, modalities=BOTH)]

    whole, outputs = llm.chat(HELLO, words(8), modalities=BOTH)[0].outputs[0], asyncio.run(run())
    deltas = [output.outputs[0] for output in outputs]
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert len(outputs[-1].prompt_logprobs) == len(outputs[-1].prompt_token_ids)
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert len(whole.audio.samples) > 0
    samples = np.concatenate([delta.audio.samples for delta in deltas if delta.audio])
    np.testing.assert_allclose(samples, whole.audio.samples, atol=1e-3)
    assert llm.chat(HELLO, words(8))[0].outputs[0].audio is None


def test_sound_comes_while_the_text_is_being_written(streaming):
    async def run():
        async with aclosing(streaming.chat(HELLO, words(20000, ignore_eos=True), modalities=BOTH)) as outputs:
            return await anext(output.outputs[0] async for output in outputs if output.outputs[0].audio)

    assert len(asyncio.run(run()).token_ids) < 20000


def test_others_go_on_while_speech_is_held_up_and_it_can_be_aborted(streaming, monkeypatch):
    entered, release, vocode = threading.Event(), threading.Event(), Vocos.__call__

    def held_up(self, mel):
        entered.set()
        assert release.wait(60)
        return vocode(self, mel)

    async def run():
        spoken = streaming.chat(HELLO, words(4), "spoken", modalities=BOTH)
        while len((await anext(spoken)).outputs[0].token_ids) < 4:
            pass
        assert await asyncio.to_thread(entered.wait, 60)
        other = [output async for output in streaming.chat(HELLO, words(4))]
        await streaming.abort("spoken")
        return other[-1].outputs[0].finish_reason, [output.outputs[0].finish_reason async for output in spoken]

    monkeypatch.setattr(Vocos, "__call__", held_up)
    try:
        assert asyncio.run(run()) == ("length", ["abort"])
    finally:
        release.set()


def test_a_failure_in_speech_fails_only_its_request(llm, monkeypatch):
    monkeypatch.setattr(Vocos, "__call__", lambda self, mel: 1 / 0)
    with pytest.raises(EngineError, match="Speech failed with ZeroDivisionError"):
        llm.chat(HELLO, words(20000, ignore_eos=True), modalities=BOTH)
    assert len(llm.chat(HELLO, words(3))[0].outputs[0].token_ids) == 3
    assert {metric.name: metric.value for metric in llm.get_metrics()}["vllm:num_requests_running"] == 0


def test_a_seed_repeats_sampled_speech(llm, brief):
    def run(seed):
        params = SamplingParams(seed=seed, max_tokens=1, allowed_token_ids=word_ids()[:1])
        return llm.chat(HELLO, params, modalities=BOTH)[0].outputs[0].audio.samples[:4000]

    first = run(1)
    np.testing.assert_allclose(run(1), first, atol=1e-3)
    assert not np.allclose(run(2), first, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda llm: llm.speak(" "), "not blank"),
        (lambda llm: llm.speak("Hi", temperature=-1), "temperature"),
        (lambda llm: llm.chat(HELLO, modalities="audio"), "modalities must be"),
        (lambda llm: llm.chat(HELLO, modalities=["text", "video"]), "output modality"),
        (lambda llm: llm.chat(HELLO, SamplingParams(n=2), modalities=BOTH), "n=1"),
        (lambda llm: llm.chat(HELLO, add_generation_prompt=False, modalities=BOTH), "generation prompt"),
    ],
)
def test_bad_requests_are_refused(llm, call, complaint):
    with pytest.raises(InputError, match=complaint):
        call(llm)


def test_a_session_speaks(llm, brief):
    with llm.session() as session:
        session.append(HELLO[0])
        output = session.generate(words(3), modalities=BOTH).outputs[0]
    assert len(output.token_ids) == 3
    assert output.audio.samples.std() > 0.01


def test_dummy_weights_speak(model):
    async def run():
        async with aclosing(llm.chat(HELLO, words(2), modalities=BOTH)) as outputs:
            return await anext(output.outputs[0].audio async for output in outputs if output.outputs[0].audio)

    llm = AsyncLLM(str(model), load_format="dummy")
    samples = asyncio.run(run()).samples
    llm.shutdown()
    assert 0 < samples.std() < np.inf


def test_a_checkpoint_without_speech_files_answers_in_text_only():
    with pack("minicpm-o-2.6").llm() as llm:
        with pytest.raises(InputError, match=r"cannot speak.* has no assets/"):
            llm.speak("Hello")
        assert len(llm.chat(HELLO, words(2))[0].outputs[0].token_ids) == 2


def test_a_model_without_speech_refuses(model):
    with LLM(str(model), hf_overrides={"init_tts": False}) as llm, pytest.raises(InputError, match="cannot speak"):
        llm.chat(HELLO, modalities=BOTH)


def test_the_plan_counts_the_speech_weights(llm):
    tensors = json.loads((PACK / "tensors.json").read_text("utf-8"))["tensors"]
    stored = 4 * sum(np.prod(tensor["shape"]) for name, tensor in tensors.items() if name.startswith("tts.model."))
    assert llm.memory_plan.speech_bytes > stored > 0
