"""Calls whose arguments stand between tags. What a template writes of a call is the oracle for its format."""

import json
import re
from datetime import date
from itertools import product
from types import SimpleNamespace
from typing import Literal

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel
from tokenizers import Tokenizer, models

from conformance import pack, published
from omnizoo import InputError, SamplingParams, ToolCall
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling.structured.parameters import Branch
from omnizoo.sampling.structured.strings import string_terms
from omnizoo.sampling.structured.vocabulary import Vocabulary
from sampling.scripted import HELLO, thinker, wanting


class Place(BaseModel, extra="forbid"):
    city: str
    near: list["Place"] = []


class Trip(BaseModel):
    note: str
    code: str
    days: int
    place: Place
    mode: Literal["bus", "3"]
    start: date
    early: bool = False
    guide: str | None = None
    driver: str | None = None
    price: float | None = None
    seat: int | str = 0


ARGUMENTS = {
    "days": 3,
    "note": ' "é" </parameter> </arg_value\n\n</tool_call> \\ 1234567890123456789012345\n',
    "code": "007",
    "mode": "3",
    "place": {"city": "a</arg_value>\nb", "near": [{"city": "Łódź"}]},
    "start": "2024-02-29",
    "early": True,
    "guide": None,
    "driver": "12",
    "price": -1.5,
    "seat": 12,
}
TOOLS = [{"name": "trip", "parameters": Trip}, {"name": "trip_end"}]
CALLS = [("trip", ARGUMENTS), ("trip_end", {})]


def ask(*script, messages=HELLO, tools=TOOLS, max_tokens=700, **options):
    with wanting(*script):
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        return thinker().chat(messages, params, tools=tools, **options)[0]


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def call(**arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"


def written_by(template):
    earlier = {"role": "assistant", "content": "Wait.", "tool_calls": [ToolCall(n, json.dumps(a)) for n, a in CALLS]}
    messages = [*HELLO, earlier, {"role": "tool", "content": "Booked"}]
    prompt = ask(messages=messages, tools=None, chat_template=template, max_tokens=1).prompt
    assert "<tool_response>\nBooked\n</tool_response>" in prompt
    return prompt[prompt.index("Wait.") : prompt.rindex("</tool_call>")] + "</tool_call>"


def test_calls_are_read_as_the_template_writes_them():
    output = ask(written_by(None))
    answer = output.outputs[0]
    assert (answer.text, calls_of(answer), answer.finish_reason, output.warnings) == ("Wait.", CALLS, "stop", [])


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "minicpm-v-4.6"])
def test_the_published_templates_write_the_same(name):
    assert written_by((published(name) / "chat_template.jinja").read_text()) == written_by(None)


def test_other_tags_are_only_data():
    template = (published("glm-ocr") / "chat_template.jinja").read_text()
    earlier = {"role": "assistant", "content": "Wait.", "reasoning": "Hm"}
    earlier["tool_calls"] = [ToolCall(name, json.dumps(arguments)) for name, arguments in CALLS]
    messages = [*HELLO, earlier, {"role": "tool", "content": "Booked"}]
    with pack("glm-ocr").llm(max_model_len=4096, max_num_batched_tokens=512, chat_template=template) as llm:
        prompt = llm.chat(messages, SamplingParams(max_tokens=1))[0].prompt
        written = prompt[prompt.index("<think>Hm") : prompt.index("<|observation|>")]
        with wanting(written, vocabulary="glm-ocr", end="<|observation|>"):
            [output] = llm.chat(HELLO, SamplingParams(temperature=0), tools=TOOLS)
    answer = output.outputs[0]
    assert (answer.reasoning, answer.text, calls_of(answer), output.warnings) == ("Hm", "Wait.", CALLS, [])


def test_a_template_without_tools_is_given_the_same_format():
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    earlier = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": "b", "c": [1]}}]}
    prompt = ask(messages=[*HELLO, earlier], chat_template=template, max_tokens=1).prompt
    assert call(a="b", c="[1]") in prompt and prompt.count("<parameter=") == 3


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "f"}}])
def test_calls_come_after_the_thinking(choice):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}]
    script = f"{call(a='x')}?</think>\n\n{call(a=1)}\n{call(a=2)}"
    answer = ask(script, tools=tools, tool_choice=choice, enable_thinking=True).outputs[0]
    assert (answer.reasoning, answer.text) == (call(a="x") + "?", "")
    assert calls_of(answer) == [("f", {"a": 1}), ("f", {"a": 2})][: 1 if isinstance(choice, dict) else 2]


def test_a_random_model_fits_the_schema():
    properties = {
        "word": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": r"^[A-C]{2}\d$"},
        "day": {"type": "string", "format": "date", "pattern": "^20"},
        "kind": {"enum": ["a", "true", 2, None, [1]]},
        "size": {"anyOf": [{"type": "integer", "minimum": 10, "maximum": 12}, {"$ref": "#/$defs/digit"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "sure": {"type": ["boolean", "null"]},
        "never": False,
    }
    digit = {"type": "string", "pattern": "^[1-3]$"}
    schema = {"properties": properties, "required": ["size", "code", "word"], "$defs": {"digit": digit}}
    params = SamplingParams(n=8, seed=0, temperature=2, max_tokens=400)
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    [output] = thinker().chat(HELLO, params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    calls = [arguments for answer in output.outputs for _, arguments in calls_of(answer)]
    for arguments in calls:
        jsonschema.validate(arguments, schema | {"additionalProperties": False})
    assert len(calls) == 8 and {key for arguments in calls for key in arguments} == properties.keys() - {"never"}


def test_open_wide_and_recursive_schemas():
    def read(schema, script):
        [(_, arguments)] = calls_of(ask(script, tools=[{"name": "f", "parameters": schema}]).outputs[0])
        return arguments

    assert read({"type": "object"}, call(a="x", b="[1]", c="NaN", d='"q"')) == {
        "a": "x",
        "b": [1],
        "c": "NaN",
        "d": '"q"',
    }
    assert read({"properties": {"a": {"type": "string", "maxLength": 100_000}}}, call(a="\n<\n")) == {"a": "\n<\n"}
    mixed = {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    assert read(mixed, call(ab=1, a=2)) == {"ab": 1, "a": "2"}
    wide = {"properties": {f"p{number}": {"type": "integer"} for number in range(70)}, "required": ["p9"]}
    assert read(wide, call(p9=1, p69=2)) == {"p9": 1, "p69": 2}
    assert read(Place, call(city="a", near='[{"city": "b"}]')) == {"city": "a", "near": [{"city": "b"}]}


def test_a_number_has_an_end():
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}}]
    output = ask(call(a='"', b="1" * 30), tools=tools, max_tokens=90)
    written = thinker().get_tokenizer().decode(output.outputs[0].token_ids)
    assert "1" * 20 in written and "1" * 21 not in written


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "string", "format": "ipv6"}}}, "ipv6"),
        ({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "choice among"),
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {"a": {"type": "text"}, "b": 3}, "required": "a"}, "'f'"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, "absent"),
        ({"properties": {"a": {"type": "string", "pattern": "(?=a)a"}}}, "a\\)a"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "'f'"),
        ({"properties": {"a": {"enum": ["x\n</parameter>\n", "y"]}}}, "closing tag"),
    ],
)
def test_what_cannot_be_enforced_is_named(schema, cause):
    [warning] = ask("Hi", tools=[{"name": "f", "parameters": schema}]).warnings
    assert "enforced only in part" in warning
    with pytest.raises(InputError, match=cause):
        ask("Hi", tools=[{"name": "f", "parameters": schema, "strict": True}])


def arguments_of(properties, script, **rest):
    [(_, arguments)] = calls_of(
        ask(script, tools=[{"name": "f", "parameters": {"properties": properties, **rest}}]).outputs[0]
    )
    return arguments


@pytest.mark.parametrize("bound", [{"minLength": 30}, {"maxLength": 100_000}, {"pattern": "x"}, {"enum": ["[a]", "n"]}])
def test_a_bounded_string_leaves_room_for_the_other_types(bound):
    union = {"anyOf": [{"type": "string", **bound}, {"type": ["null", "integer", "array", "object"]}]}
    text = bound.get("enum", ["12 x [a]" * 4])[0]
    wanted = {"a": None, "b": 12, "c": [1, "y"], "d": {"e": []}, "e": text}
    script = call(**{key: value if key == "e" else json.dumps(value) for key, value in wanted.items()})
    assert arguments_of(dict.fromkeys(wanted, union), script) == wanted


def test_an_empty_string_may_share_its_line_break():
    script = call(a="", b=1).replace("\n\n", "\n")
    assert arguments_of({"a": {"type": "string"}, "b": {"type": "integer"}}, script) == {"a": "", "b": 1}
    assert arguments_of({"a": {"type": "string", "minLength": 1, "maxLength": 3}}, script)["a"]


def test_types_survive_the_order_of_keys_a_choice_and_a_broken_schema():
    pair = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}}
    either = {"anyOf": [pair, {"type": "string"}]}
    assert arguments_of({"a": either, "b": either}, call(a='{"y": 1, "x": 2}', b='{"y": "1"}')) == {
        "a": {"y": 1, "x": 2},
        "b": '{"y": "1"}',
    }
    word = {"enum": ["None", None]}
    assert arguments_of({"a": word, "b": word}, call(a="None", b="null")) == {"a": "None", "b": None}
    broken = {"a": {"type": "string"}, "b": {"type": "float"}, "c": {"type": "string", "maxLength": "3"}}
    assert arguments_of(broken, call(a=1, b=2, c=3), required=["b"]) == {"a": "1", "b": 2, "c": "3"}
    assert arguments_of({}, call(a=1), anyOf=[{"properties": {key: {"type": "string"}}} for key in "ab"]) == {"a": "1"}


@pytest.mark.parametrize("pattern", ["^a|b$", "(^a)|(?:b$)", r"^[|^]$|^a\|$|b", "(?i)^A$|^B", "^(a|b)$", "^(a)|(b)c"])
def test_each_alternative_of_a_pattern_has_its_own_anchors(pattern):
    grammar = f"start: TEXT\nTEXT: {' & '.join(string_terms(Branch('string', ({'pattern': pattern},)), '>', []))}"
    for text in map("".join, product(["", *"abc|"], repeat=3)):
        matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0)
        accepted = matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
        assert accepted == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("script", ["Wait.\n\n" + call(), "Wait.\n", "Wait.\nMore"])
def test_white_space_can_stop_the_text(script):
    with wanting(script):
        [output] = thinker().chat(HELLO, SamplingParams(temperature=0, stop="\n"), tools=[{"name": "f"}])
    assert (output.outputs[0].text, output.outputs[0].stop_reason, output.outputs[0].tool_calls) == ("Wait.", "\n", [])


def test_forced_text_has_the_real_tokenizers_own_tokens():
    folder = published("qwen-vocabulary")
    real = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    tiny = thinker()._front.builder.tokenizer.backend
    real.pre_tokenizer, real.decoder = tiny.pre_tokenizer, tiny.decoder
    form = SimpleNamespace(load_tokenizer=lambda: real, added_tokens=dict, answer_tokens=lambda _: (), typed_tokens=())
    vocabulary = Vocabulary(PromptTokenizer(form, (), ()), real.get_vocab_size(), ())
    for text in "\n<function=get_weather>\n", '\n{"name": "', "<parameter=city>\n", "\n\n  indented", " answer":
        assert vocabulary(text.encode()) == real.encode(text).ids
