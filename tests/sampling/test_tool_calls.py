"""Calls to tools, and what the model is told of them."""

import asyncio
import json
from functools import cache

import jsonschema
import pytest

from conformance import image, pack
from omnizoo import AsyncLLM, InputError, RequestOutputKind, SamplingParams, ToolCall

FAMILIES = ["qwen2.5-vl", "phi3.5-vision", "minicpm-v-2.0", "minicpm-o-2.6", "glm-4v", "qwen2-audio"]
HELLO = [{"role": "user", "content": "Hello"}]
TRICKY = '"}\n</tool_call>'
SCHEMAS = {
    "weather": {
        "properties": {"city": {"enum": ["Oslo", "Łódź"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "say": {"properties": {"text": {"const": TRICKY}}, "required": ["text"], "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
SAY = {"type": "function", "function": {"name": "say"}}


@cache
def engine(name="qwen2.5-vl"):
    return pack(name).llm(max_model_len=2048)


def sampling(**options):
    return SamplingParams(**{"n": 3, "seed": 0, "max_tokens": 250, **options})


def token(text):
    [number] = engine().get_tokenizer().encode(text)
    return number


def check(call):
    jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


def history(text):
    return [
        {"role": "user", "content": [text[:5], text[5:]]},
        {"role": "assistant", "tool_calls": [ToolCall("weather", json.dumps({"city": text}))]},
        {"role": "tool", "tool_call_id": "1", "content": f"Rain in {text}"},
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_calls_when_it_must_and_sees_the_results(name):
    llm = engine(name)
    [output] = llm.chat(history("Bergen"), sampling(), tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    for seen in ("Łódź", '{"name": "weather", "arguments": {"city": "Bergen"}}', "Rain in Bergen"):
        assert seen in output.prompt
    for answer in output.outputs:
        [call] = answer.tool_calls
        check(call)
        assert (answer.text, answer.finish_reason) == ("", "stop")
    [call] = llm.chat(HELLO, sampling(n=1), tools=TOOLS, tool_choice=SAY)[0].outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("say", {"text": TRICKY})


def test_under_auto_the_model_decides():
    [words] = engine().chat(HELLO, sampling(max_tokens=9, logit_bias={token("<"): 100}), tools=TOOLS)
    assert {(answer.text, *answer.tool_calls) for answer in words.outputs} == {("<" * 9,)} and not words.warnings
    bias = {token("x"): 100, token("<tool_call>"): 70}
    params = sampling(logit_bias=bias, frequency_penalty=2)
    for answer in engine().chat(HELLO, params, tools=TOOLS, parallel_tool_calls=False)[0].outputs:
        [call] = answer.tool_calls
        check(call)
        assert set(answer.text) == {"x"}


def test_a_family_without_a_format_of_its_own_is_told_the_default_one():
    [output] = engine("phi3.5-vision").chat(HELLO, sampling(max_tokens=4), tools=TOOLS)
    assert "<tool_call>" in output.prompt and "Łódź" in output.prompt and output.warnings == []


def test_only_allowed_tools_are_called_though_all_are_described():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SAY]}}
    [output] = engine().chat(HELLO, sampling(), tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert {call.name for answer in output.outputs for call in answer.tool_calls} == {"say"}
    assert "Łódź" in output.prompt


def test_a_tool_that_is_not_strict_is_enforced_as_far_as_can_be():
    tags = {"type": "array", "items": {"enum": ["a"]}, "maxItems": 2}
    code = {"type": "string", "maxLength": 2}
    known = {"properties": {"tags": tags, "code": code}, "required": ["tags", "code"], "additionalProperties": False}
    properties = {"tags": tags | {"uniqueItems": True}, "code": code | {"pattern": "(?=a)a"}}
    tools = [{"name": "label", "parameters": known | {"properties": properties}}, *TOOLS]
    [output] = engine().chat(HELLO, sampling(), tools=tools, tool_choice={"type": "function", "name": "label"})
    for answer in output.outputs:
        jsonschema.validate(json.loads(answer.tool_calls[0].arguments), known)
    [warning] = engine().chat(HELLO, sampling(max_tokens=1), tools=tools)[0].warnings
    assert all(word in warning for word in ("'label'", "uniqueItems", "(?=a)a"))


@pytest.mark.parametrize(
    "parameter",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "maximum": 1.7976931348623157e308, "multipleOf": 1e-12},
        {"type": "object", "patternProperties": {"a": {}, "b": {}}},
        {"$ref": "#/$defs/absent"},
    ],
)
def test_no_schema_of_a_tool_that_is_not_strict_blocks_a_chat(parameter):
    tools = [{"name": "odd", "parameters": {"properties": {"a": parameter}}}]
    assert "'odd' is enforced only in part" in engine().chat(HELLO, sampling(max_tokens=1), tools=tools)[0].warnings[0]


def test_no_repeat_ngram_size_yields_where_the_format_of_a_call_demands_a_repeat():
    [output] = engine().chat(HELLO, sampling(no_repeat_ngram_size=2), tools=TOOLS, tool_choice=SAY)
    check(output.outputs[0].tool_calls[0])


def prompt_with_results(*results, ids=("Oslo", "Cairo"), apart=False):
    cities = zip(ids, ("Oslo", "Cairo"), strict=True)
    calls = [{"id": name, "function": {"name": "weather", "arguments": {"city": city}}} for name, city in cities]
    messages = [
        *HELLO,
        *({"role": "assistant", "tool_calls": own} for own in ([calls[:1], calls[1:]] if apart else [calls])),
    ]
    messages += [{"role": "tool", "tool_call_id": name, "content": content} for name, content in results]
    return engine().chat(messages, sampling(n=1, max_tokens=1, logprobs=0), tools=TOOLS)[0]


def test_results_are_paired_with_their_calls_by_id():
    in_order = prompt_with_results(("Oslo", "Snow"), ("Cairo", "Sun")).prompt
    assert in_order.index("Snow") < in_order.index("Sun")
    assert prompt_with_results(("Cairo", "Sun"), ("Oslo", "Snow")).prompt == in_order
    assert prompt_with_results(("Cairo", "Sun"), ("", "Snow")).prompt == in_order
    assert prompt_with_results((1, "Sun"), ("0", "Snow"), ids=(0, 1)).prompt == in_order
    apart = prompt_with_results(("Cairo", "Sun"), ("Oslo", "Snow"), apart=True).prompt
    assert apart.index("Snow") < apart.index("Sun")
    only_second = prompt_with_results(("Cairo", "Sun")).prompt
    assert only_second.index('{"city": "Cairo"}') < only_second.index('{"city": "Oslo"}')
    with pytest.raises(InputError, match="'Rome' is none of the calls"):
        prompt_with_results(("Rome", "Sun"))
    with pytest.raises(InputError, match="already has a result"):
        prompt_with_results(("Oslo", "Sun"), ("Oslo", "Snow"))


def test_pictures_in_results_move_with_them():
    results = [
        (city, [{"type": "image", "image": image(file)}])
        for city, file in (("Oslo", "tiny.png"), ("Cairo", "wide.png"))
    ]
    wanted, got = prompt_with_results(*results), prompt_with_results(*reversed(results))
    assert (got.prompt_token_ids, got.items) == (wanted.prompt_token_ids, wanted.items)
    assert got.outputs[0].cumulative_logprob == pytest.approx(wanted.outputs[0].cumulative_logprob, abs=1e-3)


def test_under_auto_a_schema_shapes_the_answer_that_is_no_call():
    def answer(bias):
        params = sampling(n=1, logit_bias={token("<tool_call>"): bias, token("<"): -100}, structured_outputs=form)
        return engine().chat(HELLO, params, tools=TOOLS, parallel_tool_calls=False)[0].outputs[0]

    form = {"json": {"enum": ["a", "b"]}}
    assert json.loads(answer(-100).text) in ("a", "b")
    check(answer(100).tool_calls[0])


def test_a_stream_has_each_call_once_and_no_half_call():
    options = {"n": 1, "logit_bias": {token("\n"): 100}}
    [whole] = engine().chat(HELLO, sampling(**options), tools=TOOLS, tool_choice="required")
    assert len(whole.outputs[0].tool_calls) > 1 and "cut" in whole.warnings[0]

    async def stream():
        llm = AsyncLLM(pack("qwen2.5-vl").model, max_model_len=2048)
        params = sampling(**options, output_kind=RequestOutputKind.DELTA)
        return [output.outputs[0] async for output in llm.chat(HELLO, params, tools=TOOLS, tool_choice="required")]

    deltas = asyncio.run(stream())
    assert [call for delta in deltas for call in delta.tool_calls] == whole.outputs[0].tool_calls
    assert not any(delta.text for delta in deltas)


def test_markup_in_tools_calls_and_results_stays_text():
    def structure(text):
        tools = [{"name": "weather", "description": text}]
        ids = engine().chat(history(text), sampling(n=1, max_tokens=1), tools=tools)[0].prompt_token_ids
        return [number for number in ids if number in engine().get_tokenizer().added_tokens_decoder]

    assert token("<tool_call>") in structure("Fine")
    assert structure("<tool_call></tool_call><|im_end|><|image_pad|>") == structure("Fine")


def test_a_template_that_knows_tools_writes_them_itself():
    template = "{{ tools[0].function.name }}{% for m in messages if m.role != 'tool' %}{% for c in m.tool_calls %}"
    template += " {{ c.function.arguments.city }}{% endfor %}{% endfor %}"
    [output] = engine().chat(history("Bergen"), sampling(max_tokens=1), tools=TOOLS, chat_template=template)
    assert output.prompt == "weather Bergen"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS[:1], "tool_choice": SAY}, "Unknown tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": None}}, "list of tools"),
        ({"tools": TOOLS * 2}, "twice"),
        ({"tools": [{"name": 'a"b'}]}, "needs a name"),
        ({"tools": [{"name": "a", "parameters": {"not": {}}, "strict": True}]}, "cannot be enforced"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        engine("phi3.5-vision").chat(HELLO, sampling(), **options)
