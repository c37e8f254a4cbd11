"""Calls that are an object with bare keys, after thoughts between special tokens, as Gemma 4 writes them."""

import asyncio
import json
from functools import cache

import jsonschema
import pytest

from conformance import pack, published
from omnizoo import AsyncLLM, InputError, RequestOutputKind, SamplingParams, ToolCall
from sampling.scripted import HELLO, wanting
from sampling.test_tagged_calls import ARGUMENTS, TOOLS, calls_of

QUOTE = '<|"|>'
INTEGER, WORD = {"type": "integer"}, {"type": "string", "maxLength": 3}
BARE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"


@cache
def gemma():
    return pack("gemma4-e").llm(max_model_len=4096, max_num_batched_tokens=512, max_num_seqs=8)


def ask(*script, messages=HELLO, end="<|tool_response>", max_tokens=500, **options):
    with wanting(*script, vocabulary="gemma4-e", end=end):
        return gemma().chat(messages, SamplingParams(temperature=0, max_tokens=max_tokens), **options)[0]


def call(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("'", QUOTE)


def tool(properties, **rest):
    return [{"name": "f", "parameters": {"properties": properties, **rest}}]


@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-moe"])
def test_a_turn_is_read_as_the_published_template_writes_it_and_goes_on_after_the_results(name):
    options = {"chat_template": (published(name) / "chat_template.jinja").read_text(), "enable_thinking": True}
    calls = [("trip", ARGUMENTS | {"code": "<tool_call|>,a:{"}), ("trip_end", {})]
    earlier = {"role": "assistant", "reasoning": "Hm", "tool_calls": [ToolCall(n, json.dumps(a)) for n, a in calls]}
    messages = [*HELLO, earlier, {"role": "tool", "content": "Booked"}, {"role": "tool", "content": "Done"}]
    later = ask("<|channel>thought\nSo<channel|>Go.", messages=messages, tools=TOOLS[1:], end="<turn|>", **options)
    assert (later.outputs[0].reasoning, later.outputs[0].text) == ("So", "Go.")
    written, *results = later.prompt.partition("<|turn>model\n")[2].split("<|tool_response>")
    assert results == [
        f"response:trip{{value:{QUOTE}Booked{QUOTE}}}<tool_response|>",
        f"response:trip_end{{value:{QUOTE}Done{QUOTE}}}<tool_response|>",
    ]
    output = ask(written, tools=TOOLS, **options)
    answer, tokenizer = output.outputs[0], gemma().get_tokenizer()
    assert (answer.reasoning, answer.text, calls_of(answer), output.warnings) == ("Hm", "", calls, [])
    assert tokenizer.decode(answer.token_ids) == written + "<|tool_response>"


@pytest.mark.parametrize(("choice", "text"), [("auto", "Wait."), ("required", "")])
def test_calls_follow_thoughts_and_text(choice, text):
    script = f"<|channel>thought\n{call('a:x')}\n<channel|>{text}\n{call('a:1')}{call('')}"
    answer = ask(script, tools=tool({"a": INTEGER}), tool_choice=choice, enable_thinking=True).outputs[0]
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("call:f{a:x}", text, "stop")
    assert calls_of(answer) == [("f", {"a": 1}), ("f", {})]


@pytest.mark.parametrize(
    ("tools", "written", "wanted"),
    [
        (tool({"xml:lang": WORD, "xml": INTEGER}), "xml:-3,xml:lang:'\"\n\\'", {"xml": -3, "xml:lang": '"\n\\'}),
        (tool({"a": {}}), "a:[{b c:null,1:1e-05},[],{},None]", {"a": [{"b c": None, "1": 1e-5}, [], {}, None]}),
        (tool({"a": WORD}, additionalProperties=INTEGER), "ab:1,a:'2'", {"ab": 1, "a": "2"}),
        (tool({f"p{n}": INTEGER for n in range(70)}), "p9:1,p69:2", {"p9": 1, "p69": 2}),
        (tool({"a": {"enum": [[1, "x"], {"b": True}]}}), "a:{b:true}", {"a": {"b": True}}),
    ],
)
def test_odd_keys_and_open_wide_and_constant_objects(tools, written, wanted):
    assert calls_of(ask(call(written), tools=tools).outputs[0]) == [("f", wanted)]


def test_a_random_model_fits_the_schema():
    kinds = [
        {"properties": {"kind": {"const": kind}, "size": INTEGER | bounds}, "required": ["kind", "size"]}
        for kind, bounds in {"a": {"minimum": 1, "maximum": 3}, "b": {"minimum": 2, "maximum": 40}}.items()
    ]
    properties = {
        "code": {"type": "string", "pattern": r"^[A-C]{2}\d$"},
        "part": {"type": "object", "anyOf": kinds},
        "row": {"type": "array", "prefixItems": [WORD], "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "next": {"$ref": "#/$defs/chain"},
        "never": False,
    }
    chain = {"type": ["object", "null"], "properties": {"next": {"$ref": "#/$defs/chain"}}}
    [own] = tool(properties, required=["part", "row"], **{"$defs": {"chain": chain}})
    params = SamplingParams(n=8, seed=0, temperature=2, max_tokens=200, thinking_token_budget=0)
    options = {"tools": [own | {"strict": True}], "tool_choice": "required", "parallel_tool_calls": False}
    [output] = gemma().chat(HELLO, params, **options)
    calls = [arguments for answer in output.outputs for _, arguments in calls_of(answer)]
    for arguments in calls:
        jsonschema.validate(arguments, own["parameters"] | {"additionalProperties": False})
    assert len(calls) == 8 and {key for arguments in calls for key in arguments} == properties.keys() - {"never"}


def test_a_number_has_an_end_and_a_string_of_digits_has_none():
    script = call(f"a:'\":{'2' * 30}',b:{'1' * 30}")
    output = ask(script, tools=tool({"a": {"type": "string"}, "b": INTEGER}), max_tokens=90)
    written = gemma().get_tokenizer().decode(output.outputs[0].token_ids)
    assert "2" * 30 in written and "1" * 20 in written and "1" * 21 not in written


def test_what_cannot_be_enforced_within_a_value_is_named():
    [own] = tool({"a": {"type": "array", "items": {"type": "object", "minProperties": 1}}})
    assert ["minProperties" in warning for warning in ask("Hi", tools=[own]).warnings] == [True]
    with pytest.raises(InputError, match="minProperties"):
        ask("Hi", tools=[own | {"strict": True}])


def test_a_template_without_tools_is_given_the_same_format_and_typed_marks_stay_text():
    calls = [{"name": "f", "arguments": {"a": [1, {"b": f"x{QUOTE}y"}]}}, {"name": "f"}]
    output = ask(messages=[*HELLO, {"role": "assistant", "tool_calls": calls}], chat_template=BARE)
    assert call("a:[1,{b:'x'y'}]") + call("") in output.prompt
    assert output.prompt_token_ids.count(gemma().get_tokenizer().encode(QUOTE)[-1]) == 2


def test_thoughts_between_special_tokens_can_be_continued():
    options = {"continue_final_message": True, "add_generation_prompt": False, "chat_template": BARE}
    messages = [*HELLO, {"role": "assistant", "content": "<|channel>thought\nHm"}]
    output = ask("a<channel|>b", messages=messages, end="<turn|>", **options)
    assert (output.outputs[0].reasoning, output.outputs[0].text) == ("a", "b")
    assert gemma().get_tokenizer().encode("<|channel>")[-1] in output.prompt_token_ids


def test_a_stream_has_no_marks_and_each_call_once():
    async def stream(engine):
        params = SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA)
        return [output.outputs[0] async for output in engine.chat(HELLO, params, tools=tool({"a": INTEGER}))]

    script = f"<|channel>thought\nHm\n<channel|>A < b.\n{call('a:1')}{call('a:2')}"
    engine = AsyncLLM(pack("gemma4-e").model, max_model_len=1024)
    with wanting(script, vocabulary="gemma4-e", end="<|tool_response>"):
        deltas = asyncio.run(stream(engine))
    engine.shutdown()
    assert "".join(delta.reasoning or "" for delta in deltas) == "Hm"
    assert "".join(delta.text for delta in deltas) == "A < b."
    assert [each for delta in deltas for each in calls_of(delta)] == [("f", {"a": 1}), ("f", {"a": 2})]
