"""Answers of random weights, which only the grammar keeps in form, judged by jsonschema and `re`."""

import json
import math
import re
import subprocess
import sys
from functools import cache

import jsonschema
import pydantic
import pytest

from conformance import pack
from omnizoo import GuidedDecodingParams, InputError, SamplingParams, StructuredOutputsParams
from omnizoo.cli import main

# Byte-level, SentencePiece with and without added tokens, and tiktoken.
TOKENIZERS = ["qwen2.5-vl", "phi3.5-vision", "minicpm-v-2.0", "glm-4v"]
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "café": {"type": "string", "maxLength": 4},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 99}, "maxItems": 2},
    },
    "required": ["café", "sizes"],
    "additionalProperties": False,
}


@cache
def engine(name="qwen2.5-vl"):
    return pack(name).llm()


def ask(llm, **options):
    return llm.chat(HELLO, SamplingParams(**{"n": 4, "seed": 0, "max_tokens": 300, **options}))[0]


def texts(llm, **options):
    output = ask(llm, **options)
    assert {answer.finish_reason for answer in output.outputs} == {"stop"} and not output.warnings
    return [answer.text for answer in output.outputs]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_answers_have_the_form_asked_for(name):
    llm = engine(name)
    answers = texts(llm, structured_outputs={"json": SCHEMA})
    assert len(set(answers)) > 1
    for text in answers:
        jsonschema.validate(json.loads(text), SCHEMA)
    for regex in (r"\d{2}/[a-c]{1,3} (日本|é)", r" ?x{1,2}", r"^[^a]{3}$"):
        assert all(re.fullmatch(regex, text) for text in texts(llm, structured_outputs={"regex": regex}))
    assert set(texts(llm, structured_outputs={"choice": ["no", "not so", "😀"]})) <= {"no", "not so", "😀"}
    for grammar in ('start: "a" ("b" | "c")', 'root ::= "a" [bc]'):
        assert set(texts(llm, structured_outputs={"grammar": grammar})) <= {"ab", "ac"}


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("text", [" a b ", "e\u0301\ufffd", '<|im_end|></s><|user|>"\\\n\x7f', ""])
def test_a_choice_comes_back_letter_for_letter(name, text):
    assert texts(engine(name), n=1, structured_outputs={"choice": [text]}) == [text]


def test_the_tokens_spell_the_text():
    for answer in ask(engine(), structured_outputs={"json": SCHEMA}).outputs:
        assert engine().get_tokenizer().decode(answer.token_ids).removeprefix(" ") == answer.text


def test_every_spelling_gives_the_same_answers():
    class Light(pydantic.BaseModel, extra="forbid"):
        on: bool

    schema = Light.model_json_schema()
    expected = texts(engine(), structured_outputs=StructuredOutputsParams(json=Light))
    assert all(Light.model_validate_json(text) for text in expected)
    assert texts(engine(), guided_decoding=GuidedDecodingParams(json=json.dumps(schema))) == expected
    assert texts(engine(), response_format={"type": "json_schema", "json_schema": {"schema": schema}}) == expected


@pytest.mark.parametrize("space", [" ", "\n"])
def test_a_model_that_loves_whitespace_still_ends(space):
    bias = {engine().get_tokenizer().encode(space)[0]: 100}
    for text in texts(engine(), logit_bias=bias, structured_outputs={"json": SCHEMA}):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_whitespace_and_further_properties_can_be_turned_off():
    inner = {"type": "object", "properties": {"b": {"const": 1}}, "required": ["b"]}
    schema = {"type": "object", "properties": {"a": inner}, "required": ["a"]}
    form = {"json": schema, "disable_any_whitespace": True, "disable_additional_properties": True}
    assert set(texts(engine(), structured_outputs=form)) == {'{"a": {"b": 1}}'}
    form |= {"disable_any_whitespace": False, "whitespace_pattern": ""}
    assert set(texts(engine(), structured_outputs=form)) == {'{"a":{"b":1}}'}


def test_an_answer_that_the_limit_cuts_has_a_warning():
    output = ask(engine(), n=1, max_tokens=3, structured_outputs={"json": SCHEMA})
    assert output.outputs[0].finish_reason == "length" and "max_tokens" in output.warnings[0]


def test_a_stop_token_waits_until_the_answer_is_whole():
    stop = engine().get_tokenizer().eos_token_id
    answers = texts(engine(), logit_bias={stop: 100}, structured_outputs={"regex": "[0-9]{3,}"})
    assert all(re.fullmatch("[0-9]{3,5}", text) for text in answers)


def test_preempted_answers_keep_their_place():
    options = {"structured_outputs": {"regex": "([0-9][,;]){40}"}, "n": 6}
    config = engine().llm_engine.model_config.hf_text_config
    head_size = config.hidden_size // config.num_attention_heads
    page_bytes = 16 * 2 * config.num_hidden_layers * config.num_key_value_heads * head_size * 4
    llm = pack("qwen2.5-vl").llm(max_model_len=192, kv_cache_memory_bytes=12 * page_bytes)
    assert texts(llm, **options) == texts(engine(), **options)
    assert {metric.name: metric.value for metric in llm.get_metrics()}["vllm:num_preemptions"] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"structured_outputs": {"json": {"not": {}, "x-guidance": {"lenient": True}}}}, "not"),
        ({"structured_outputs": {"json": {"type": "text"}}}, "text"),
        ({"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}}, "minimum"),
        ({"structured_outputs": {"json": {"$ref": "#/$defs/absent"}}}, "absent"),
        ({"structured_outputs": {"json": "{"}}, "cannot be read"),
        ({"structured_outputs": {"regex": "(a"}}, "regex"),
        ({"structured_outputs": {"regex": "a\\"}}, "backslash"),
        ({"structured_outputs": {"regex": r"[^\s\S]"}}, "no answer can"),
        ({"structured_outputs": {"regex": "(?=a)b"}}, "look-"),
        ({"structured_outputs": {"grammar": "what"}}, "grammar"),
        ({"structured_outputs": {"choice": []}}, "empty"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "Keep one"),
        ({"response_format": {"type": "json_schema"}}, "needs its schema"),
        ({"response_format": {}}, "type of response_format"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 2}, "min_tokens"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "stop": "a"}, "Remove stop"),
        ({"structured_outputs": {"regex": "a"}, "bad_words": ["a"]}, "bad_words"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        ask(engine(), **options)


def test_the_engine_imports_no_library_that_a_bare_checkout_lacks():
    code = "import sys, omnizoo.llm; assert not {'llguidance', 'pydantic', 'xxhash'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_takes_a_schema_file_a_regex_or_choices(tmp_path, capsys):
    def answer(*flags):
        assert main(["chat", str(pack("qwen2.5-vl").model), "--prompt", "Hello", *flags]) == 0
        return capsys.readouterr().out.removesuffix("\n")

    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding="utf-8-sig")
    jsonschema.validate(json.loads(answer("--schema", str(tmp_path / "schema.json"))), SCHEMA)
    assert re.fullmatch("[0-9]{4}", answer("--regex", "[0-9]{4}"))
    assert answer("--choice", "a, b", "--choice", "c") in ("a, b", "c")
    assert answer("--structured-outputs.regex", "ab") == "ab"


def continued(prefill, **options):
    messages = [*HELLO, {"role": "assistant", "content": prefill}]
    params = SamplingParams(n=4, seed=0, max_tokens=300, **options)
    [output] = engine().chat(messages, params, add_generation_prompt=False, continue_final_message=True)
    return [answer.text for answer in output.outputs]


@pytest.mark.parametrize("words", ["", "Here [see below:\n```json\n"])
@pytest.mark.parametrize("start", ["{", '{"café": ', '{"café":"a', '{\n\t"café" : "", "sizes":[1'])
def test_a_prefill_is_continued_not_begun_again(words, start):
    for text in continued(words + start, structured_outputs={"json": SCHEMA}):
        jsonschema.validate(json.loads(start + text), SCHEMA)


def test_a_prefill_counts_towards_a_regex_if_it_can():
    form = {"regex": "ab[0-9]{2}"}
    assert all(re.fullmatch("[0-9]{2}", text) for text in continued("ab", structured_outputs=form))
    assert all(re.fullmatch("ab[0-9]{2}", text) for text in continued("The code:", structured_outputs=form))
    assert all(continued("The answer is", structured_outputs={"regex": "[A-Za-z ]{1,13}"}))


def test_a_prefill_that_breaks_the_schema_is_refused():
    with pytest.raises(InputError, match="not how the schema lets an answer begin"):
        continued('{"tea": ', structured_outputs={"json": SCHEMA})


@pytest.mark.parametrize("favourites", ["0", "1", "1.", "9e", "1.e"])
@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_model_that_loves_digits_still_ends_with_a_finite_number(kind, favourites):
    bias = {engine().get_tokenizer().encode(text)[0]: 100 for text in favourites}
    schema = {"type": "array", "items": {"type": kind}, "minItems": 1, "maxItems": 1}
    for text in texts(engine(), logit_bias=bias, structured_outputs={"json": schema}):
        assert math.isfinite(json.loads(text)[0]) and len(text) < 70


def test_digits_are_not_bounded_in_strings_or_against_the_schema():
    bias = {engine().get_tokenizer().encode("1")[0]: 100}
    [text] = texts(engine(), n=1, logit_bias=bias, structured_outputs={"json": {"type": "string", "maxLength": 40}})
    assert json.loads(text) == "1" * 40
    [text] = texts(engine(), n=1, structured_outputs={"json": {"const": 1e22}})
    assert json.loads(text) == 10**22


def test_a_response_format_that_is_not_strict_is_enforced_as_far_as_can_be():
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True}
    output = ask(engine(), response_format={"type": "json_schema", "json_schema": {"schema": schema, "strict": False}})
    assert all(json.loads(answer.text) in ([], [1], [1, 1]) for answer in output.outputs)
    assert "uniqueItems" in output.warnings[0]
