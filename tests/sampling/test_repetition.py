"""Looping answers are ended, and real tables are not."""

import random
from functools import cache

import pytest

from conformance import pack
from conformance.families import prompt_builder
from engine.support import ask, greedy
from omnizoo import InputError, RepetitionDetectionParams, SamplingParams
from omnizoo.batch.records import is_incomplete
from omnizoo.cli.command import build_parser
from omnizoo.cli.flags import read_sampling_changes
from omnizoo.plugin import DocumentFormat
from omnizoo.sampling.repetition import LoopDetector, loop_detector


def test_the_detector_agrees_with_comparing_the_last_tokens():
    for seed in range(60):
        draw = random.Random(seed)
        most, count, fewest = draw.randint(1, 6), draw.randint(2, 4), draw.choice([0, 9])
        least = draw.randint(0, most)
        detector, tokens = LoopDetector(RepetitionDetectionParams(most, least, count), fewest), []
        for _ in range(100):
            tokens.append(draw.randrange(2))
            tails = {size: max(size * count, fewest) for size in range(max(least, 1), most + 1)}
            sizes = [s for s, n in tails.items() if len(tokens) >= n and tokens[-n:-s] == tokens[s - n :]]
            found = detector.add(tokens[-1])
            assert (found and found[0]) == min(sizes, default=None)


@cache
def tokenizer():
    return prompt_builder(pack("glm-ocr").folder / "files").tokenizer


def is_ended(text):
    detector = loop_detector(SamplingParams(repetition_detection=True), None, tokenizer())
    return any(map(detector.add, tokenizer().encode(text)))


ROW = "<tr>" + "<td></td>" * 8 + "</tr>"
PHRASE = "The results are shown in the table below. "


@pytest.mark.parametrize(
    "text",
    [
        ROW * 100,
        "<td>0.00</td>" * 100,
        "| n/a | - | | |\n" * 100,
        "Index" + " ." * 120 + " 7",
        (PHRASE * 7 + "So. ") * 3,
    ],
    ids=["blank form", "wide row", "equal rows", "dot leader", "refrain"],
)
def test_what_real_pages_repeat_is_left_alone(text):
    assert not is_ended(text)


@pytest.mark.parametrize(
    "text",
    [PHRASE * 60, "- 1\n" * 400, ROW * 130, ROW * 50 + PHRASE * 60],
    ids=["phrase", "item", "rows", "after rows"],
)
def test_loops_are_found(text):
    assert is_ended("Report\n" + text)


@pytest.mark.parametrize("min_tokens", [0, 9])
def test_a_loop_ends_the_answer_with_a_warning(llm, min_tokens):
    wanted = {"max_pattern_size": 3, "min_count": 5}
    letter = llm.get_tokenizer().convert_tokens_to_ids("a")
    params = greedy(30, n=2, allowed_token_ids=[letter], min_tokens=min_tokens, repetition_detection=wanted)
    output = ask(llm, "a a aaaaaaaa", params)  # the prompt does not count, though it gives drafts
    for answer in output.outputs:
        assert answer.text == "a" * max(5, min_tokens)
        assert (answer.finish_reason, answer.stop_reason) == ("length", "repetition_detected")
    [warning] = output.warnings
    assert "looping" in warning and "repetition_detection" in warning
    assert is_incomplete(warning)  # by which a batch job counts it


def test_it_is_on_by_default_only_for_document_families(llm):
    def length(llm, **options):
        ids = [llm.get_tokenizer().convert_tokens_to_ids("a")]
        return len(
            ask(llm, "Go", SamplingParams(max_tokens=405, allowed_token_ids=ids, **options)).outputs[0].token_ids
        )

    reader = pack("glm-ocr").llm(max_model_len=512)
    assert [length(reader), length(reader, repetition_detection=False), length(llm)] == [400, 405, 405]
    assert reader.get_default_sampling_params().max_tokens == 8192


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"structured_outputs": {"regex": "a{500}"}}])
def test_the_default_yields_to_options_that_ask_for_repeats(options):
    assert loop_detector(SamplingParams(**options), DocumentFormat(prompt="Read."), tokenizer()) is None


@pytest.mark.parametrize(
    "value", ["yes", {"size": 2}, {"max_pattern_size": 2}, {"min_pattern_size": 3}, {"max_pattern_size": 10**6}]
)
def test_bad_thresholds(value):
    with pytest.raises(InputError, match=r"repetition_detection|max_pattern_size"):
        SamplingParams(repetition_detection=value)


def test_the_flag_takes_a_truth_value():
    arguments = build_parser().parse_args(["chat", "model", "--repetition-detection", "false"])
    assert read_sampling_changes(arguments) == {"repetition_detection": False}
