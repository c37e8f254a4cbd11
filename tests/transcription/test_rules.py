"""Whisper's logit rules beside transformers' processors, and vLLM's forms of `generate`."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
    WhisperFeatureExtractor,
    WhisperTimeStampLogitsProcessor,
)

from engine.tiny_whisper import IDS, RATE, TASK, expected_logprobs, hearing
from omnizoo import LLM, InputError, SamplingParams
from transcription.support import END, FIRST_TIME, START, pulses

HEADER = [START, IDS["<|en|>"], IDS["<|transcribe|>"]]
SUPPRESSED, AT_FIRST = [*range(0, 256, 2), *range(START, FIRST_TIME - 1)], [*range(1, 128, 2), END]
GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0)


@pytest.fixture(scope="module")
def strict(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint[0], tmp_path_factory.mktemp("strict"), dirs_exist_ok=True)
    settings = {"suppress_tokens": SUPPRESSED, "begin_suppress_tokens": AT_FIRST, "eos_token_id": END}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with LLM(str(folder), dtype="float32") as llm:
        yield llm


def processors(length, timed):
    config = SimpleNamespace(no_timestamps_token_id=FIRST_TIME - 1, eos_token_id=END, max_initial_timestamp_index=50)
    suppressing = [SuppressTokensLogitsProcessor(SUPPRESSED), SuppressTokensAtBeginLogitsProcessor(AT_FIRST, length)]
    return LogitsProcessorList(suppressing + [WhisperTimeStampLogitsProcessor(config, length)] * timed)


@torch.no_grad()
def their_answer(model, samples, prompt, timed, most):
    """The greedy tokens, and their log-probabilities after the processors."""
    features = WhisperFeatureExtractor(chunk_length=2)(samples, sampling_rate=RATE, return_tensors="pt").input_features
    heard, ids, logprobs = model.model.encoder(features), torch.tensor([prompt]), []
    while len(logprobs) < most and ids[0, -1] != END:
        logits = model(encoder_outputs=heard, decoder_input_ids=ids).logits[:, -1]
        logprob, token = processors(len(prompt), timed)(ids, logits).log_softmax(1).max(1)
        ids, logprobs = torch.cat([ids, token[None]], 1), [*logprobs, logprob.item()]
    return ids[0, len(prompt) :].tolist(), logprobs


def test_the_timestamp_rules_equal_transformers(strict):
    rule, theirs, rng = strict._front.config.family.transcription._timed, processors(3, True), np.random.default_rng(0)
    for _ in range(40):
        answer, lean = [], rng.uniform(-3, 1)
        while len(answer) < 12 and END not in answer:
            logits = torch.tensor(rng.normal(0, 2, FIRST_TIME + 101), dtype=torch.float32)
            logits[FIRST_TIME:] += lean
            wanted = theirs(torch.tensor([HEADER + answer]), logits[None].clone())[0]
            rule.apply(logits, HEADER, answer)
            assert torch.equal(logits, wanted), answer
            answer.append(int(logits.argmax()))


def test_the_rules_read_nothing_back_from_a_device(strict):
    rule, logits = strict._front.config.family.transcription._timed, torch.zeros(1, FIRST_TIME + 101, device="meta")
    assert rule.apply(logits[0], HEADER, [FIRST_TIME, 1]) is None  # a tensor without values would refuse a read


def test_a_window_has_transformers_tokens_and_score(checkpoint, strict):
    with LLM(strict._front.config.args.model, dtype="float32", max_model_len=48) as llm:
        segments = llm.transcribe(samples := pulses(2), language="en", temperature=[0]).segments
    tokens, logprobs = their_answer(checkpoint[1], samples, HEADER, True, 24)
    ours = [token for segment in segments if segment.window_start == 0 for token in segment.token_ids]
    assert ours and ours == tokens[: len(ours)]
    assert segments[0].avg_logprob == pytest.approx(np.mean(logprobs), abs=1e-4)


def test_generate_suppresses_tokens_and_reports_the_models_own_logprobs(checkpoint, strict, llm):
    (output,), (free,) = (each.generate(hearing(pulses(1)), GREEDY) for each in (strict, llm))
    answer, samples = output.outputs[0], pulses(1)
    assert answer.token_ids == their_answer(checkpoint[1], samples, output.prompt_token_ids, False, 12)[0]
    assert answer.token_ids != free.outputs[0].token_ids
    logprobs = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    np.testing.assert_allclose(logprobs, expected_logprobs(checkpoint[1], samples, output), atol=1e-4)


def test_a_model_may_choose_the_task_that_its_prompt_leaves_open(strict):
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias={IDS["<|translate|>"]: 100})
    outputs = strict.generate([hearing(pulses(1), text) for text in ("<|startoftranscript|><|de|>", TASK)], params)
    assert [output.outputs[0].token_ids == [IDS["<|translate|>"]] for output in outputs] == [True, False]


def test_vllms_forms_agree(llm):
    ids, media = [*HEADER, FIRST_TIME - 1], {"multi_modal_data": {"audio": (pulses(1), RATE)}}
    decoder_prompts = TASK, ids, {"prompt": TASK}, {"prompt_token_ids": ids}, TASK.removeprefix("<|startoftranscript|>")
    prompts = [{"encoder_prompt": {"prompt": "", **media}, "decoder_prompt": each} for each in decoder_prompts]
    first, *others = llm.generate([{"prompt": TASK, **media}, {"prompt_token_ids": ids, **media}, *prompts], GREEDY)
    assert {(*o.prompt_token_ids, *o.outputs[0].token_ids) for o in others} == {(*ids, *first.outputs[0].token_ids)}
    assert llm.generate({"encoder_prompt": media, "decoder_prompt": None}, GREEDY)[0].prompt_token_ids == [START]
    with pytest.raises(InputError, match="Move its text to decoder_prompt"):
        llm.generate({"encoder_prompt": {"prompt": "Hello", **media}, "decoder_prompt": TASK})
