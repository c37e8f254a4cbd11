"""The Responses and Messages APIs through their official clients, against the same request to chat completions."""

import base64
import io
import json
from typing import get_args
from unittest import mock

import anthropic
import openai
import PIL.Image
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent, message_create_params
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from pydantic import BaseModel
from starlette.testclient import TestClient

from conformance import pack
from omnizoo import EngineArgs
from omnizoo.protocol.responses import ResponseBuilder
from omnizoo.serve.app import add_guards, build_routes
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings
from omnizoo.startup.budgets import RequestQuotas
from sampling.scripted import HELLO, wanting

KEY = "open-sesame"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
USUAL = {
    CHAT: {"model": "tiny", "temperature": 0, "max_tokens": 6},
    RESPONSES: {"model": "tiny", "temperature": 0, "max_output_tokens": 6, "input": "Hello"},
    MESSAGES: {"model": "tiny", "temperature": 0, "max_tokens": 6, "messages": HELLO},
}
EVENT_TYPES = {
    get_args(kind.model_fields["type"].annotation)[0]: kind
    for union in (ResponseStreamEvent, RawMessageStreamEvent)
    for kind in get_args(get_args(union)[0])
}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Of a city.", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "weather", "description": "Of a city.", "input_schema": SCHEMA}],
}
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"
SCRIPT = (*"Hm", "\n</think>\n\n", *"Wait", f"\n\n{CALL}\n{CALL}")


class Place(BaseModel):
    is_warm: bool


def encoded(form, num_pages=1):
    first, *rest = (PIL.Image.new("RGB", (64, 64), (200, 90 * page, 0)) for page in range(num_pages))
    first.save(file := io.BytesIO(), form, save_all=bool(rest), append_images=rest)
    return base64.b64encode(file.getvalue()).decode()


PNG, PDF = encoded("PNG"), encoded("PDF", 2)
PNG_URL = f"data:image/png;base64,{PNG}"


@pytest.fixture(scope="module")
def models():
    limits = {"max_model_len": 2048, "mm_processor_kwargs": {"max_pixels": 16384}}
    models = ServedModels(EngineArgs(pack("qwen3.5").model, **limits), ServerSettings(served_model_name=["tiny"]))
    with models.front:
        yield models


def client_of(models, **settings):
    settings = ServerSettings(api_key=[KEY], enable_log_requests=False, **settings)
    app = build_routes(models, settings, MediaGuard(settings, None))
    add_guards(app, settings, RequestQuotas.of(8 << 20, is_strict=True))
    return TestClient(app, "http://localhost")


@pytest.fixture(scope="module")
def http(models):
    return client_of(models)


@pytest.fixture(scope="module")
def responses(http):
    return openai.OpenAI(base_url="http://localhost/v1", api_key=KEY, http_client=http, max_retries=0).responses


@pytest.fixture(scope="module")
def messages(http):
    return anthropic.Anthropic(base_url="http://localhost", api_key=KEY, http_client=http, max_retries=0).messages


def post(http, route, suffix="", **fields):
    return http.post(route + suffix, json=USUAL[route] | fields, headers={"x-api-key": KEY})


def reply(http, route, **fields):
    response = post(http, route, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def events_of(response):
    """Each is named after its type, and fits the client's class for that."""
    pairs = [event.split("\n") for event in response.text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    for event in events:
        EVENT_TYPES[event["type"]].model_validate(event)
    return events


def prompt_of(http, route, **fields):
    """The tokens that the engine is given."""
    with mock.patch.object(ResponseBuilder, "whole", autospec=True, side_effect=ResponseBuilder.whole) as whole:
        reply(http, route, **fields)
    return whole.call_args.args[1][0].prompt_token_ids


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(entry, *keys) for key, entry in value.items() if key not in keys and entry is not None}
    return [without(entry, *keys) for entry in value] if isinstance(value, list) else value


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_pictures_and_documents_get_the_answer_of_chat(http, responses, messages):
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}
    parts = user({"type": "image_url", "image_url": {"url": PNG_URL}}, {"type": "file", "file": file}, "A\n\nWhat?")
    chat = reply(http, CHAT, messages=[{"role": "system", "content": "Be brief."}, *parts])
    text, count = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    assert text and len(chat["items"]) == 3

    notes = {"type": "input_file", "file_data": "data:text/plain;base64,QQ=="}
    image = {"type": "input_image", "image_url": PNG_URL, "detail": "auto"}
    parts = user(image, {"type": "input_file", **file}, notes, {"type": "input_text", "text": "What?"})
    ask = {"model": "tiny", "instructions": "Be brief.", "input": parts}
    response = responses.create(**ask, temperature=0, max_output_tokens=6)
    assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == (text, count, 6)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert responses.input_tokens.count(**ask).input_tokens == count

    parts = user(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A"}},
        {"type": "text", "text": "What?"},
    )
    ask = {"model": "tiny", "system": "Be brief.", "messages": parts}
    message = messages.create(**ask, max_tokens=6, extra_body={"temperature": 0})
    assert ([block.text for block in message.content], message.stop_reason) == ([text], "max_tokens")
    assert message.usage.cache_read_input_tokens > 0
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert messages.count_tokens(**ask).input_tokens == count


def test_a_response_with_thoughts_and_calls_is_the_same_streamed(http, responses):
    ask = USUAL[RESPONSES] | {"max_output_tokens": 300, "tools": TOOLS[RESPONSES], "reasoning": {"effort": "low"}}
    with wanting(*SCRIPT):
        whole = reply(http, RESPONSES, **ask)
        with responses.stream(**ask) as stream:
            streamed = stream.get_final_response()
        events = events_of(post(http, RESPONSES, stream=True, **ask))
    thoughts, message, *calls = Response.model_validate(whole).output
    assert (thoughts.content[0].text, message.content[0].text, whole["status"]) == ("Hm", "Wait", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": "Rome"})] * 2
    varying = ("id", "call_id")
    assert without(events[-1]["response"]["output"], *varying) == without(whole["output"], *varying)
    assert (streamed.output_text, len(streamed.output)) == ("Wait", 4)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    for name, text in {"reasoning_text": "Hm", "output_text": "Wait"}.items():
        assert "".join(event["delta"] for event in events if event["type"] == f"response.{name}.delta") == text
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == responses.with_raw_response.retrieve(events[0]["response"]["id"]).http_response.json()["output"]


def test_a_message_with_thoughts_and_calls_is_the_same_streamed(http, messages):
    ask = {"max_tokens": 300, "tools": TOOLS[MESSAGES], "thinking": {"type": "adaptive"}}
    with wanting(*SCRIPT):
        whole = reply(http, MESSAGES, **ask)
        events_of(post(http, MESSAGES, stream=True, **ask))
        with messages.stream(model="tiny", messages=HELLO, **ask) as stream:
            streamed = stream.get_final_message()
    thoughts, text, *calls = Message.model_validate(whole).content
    assert (thoughts.thinking, text.text) == ("Hm", "Wait")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Rome"})] * 2
    assert without(streamed.to_dict()["content"], "id") == without(whole["content"], "id")
    assert streamed.stop_reason == whole["stop_reason"] == "tool_use"
    assert streamed.usage.output_tokens == whole["usage"]["output_tokens"]


def test_thoughts_calls_and_results_go_back_as_in_chat(http):
    hidden = {"thinking": {"type": "adaptive", "display": "omitted"}, "tools": TOOLS[MESSAGES]}
    with wanting(*SCRIPT):
        first = reply(http, RESPONSES, max_output_tokens=300, tools=TOOLS[RESPONSES], enable_thinking=True)
        blocks = reply(http, MESSAGES, max_tokens=300, **hidden)["content"]
    assert blocks[0]["thinking"] == ""
    calls = [{"id": name, "function": {"name": "weather", "arguments": {"city": "Rome"}}} for name in "ab"]
    said = {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": calls}
    picture = {"type": "input_image", "image_url": PNG_URL}
    results = [{"role": "tool", "content": content} for content in ("Rain", [picture])]
    wanted = prompt_of(http, CHAT, messages=[*HELLO, said, *results], tools=TOOLS[CHAT], enable_thinking=True)

    outputs = zip(first["output"][2:], ("Rain", [picture]), strict=True)
    items = [{"type": "function_call_output", "call_id": call["call_id"], "output": out} for call, out in outputs][::-1]
    ask = {"tools": TOOLS[RESPONSES], "enable_thinking": True}
    assert prompt_of(http, RESPONSES, input=[*HELLO, *first["output"], *items], **ask) == wanted
    assert prompt_of(http, RESPONSES, input=items, previous_response_id=first["id"], **ask) == wanted

    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    outputs = zip(blocks[2:], ("Rain", [picture]), strict=True)
    results = user(*({"type": "tool_result", "tool_use_id": call["id"], "content": out} for call, out in outputs))
    conversation = [*HELLO, {"role": "assistant", "content": blocks}, *results]
    assert prompt_of(http, MESSAGES, messages=conversation, **hidden) == wanted


def test_answers_are_parsed_by_the_clients(http, responses, messages):
    with wanting('{"is_warm": true}'):
        response = responses.parse(model="tiny", input="Hello", text_format=Place)
        message = messages.parse(model="tiny", messages=HELLO, max_tokens=50, output_format=Place)
    assert response.output_parsed == message.parsed_output == Place(is_warm=True)
    with wanting("No"):  # the form decides
        [text] = reply(http, RESPONSES, text={"format": {"type": "json_object"}})["output"][0]["content"]
        [block] = reply(http, MESSAGES, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})["content"]
    assert text["text"][0] == block["text"][0] == "{"


def test_stop_sequences_a_budget_and_a_prefill(http):
    ask = {"stop_sequences": ["cd"], "thinking": {"type": "enabled", "budget_tokens": 1}, "max_tokens": 20}
    with wanting(*"xabcde"):
        events = events_of(post(http, MESSAGES, stream=True, **ask))
    deltas = [event["delta"] for event in events if "delta" in event]
    assert deltas[0]["thinking"] == "x"
    assert "".join(delta.get("text", "") for delta in deltas) == "ab"
    assert deltas[-1] == {"stop_reason": "stop_sequence", "stop_sequence": "cd"}
    assert "thinking.budget_tokens" in events[-2]["warnings"][0]
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    wanted = prompt_of(http, CHAT, messages=begun, continue_final_message=True, add_generation_prompt=False)
    assert prompt_of(http, MESSAGES, messages=begun) == wanted


def test_logprobs_are_those_of_chat(http):
    wanted = reply(http, CHAT, messages=HELLO, logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    events = events_of(post(http, RESPONSES, stream=True, top_logprobs=2, include=["message.output_text.logprobs"]))
    logprobs = Response.model_validate(events[-1]["response"]).output[0].content[0].logprobs
    assert [step.logprob for step in logprobs] == pytest.approx([step["logprob"] for step in wanted], abs=1e-4)
    assert {len(step.top_logprobs) for step in logprobs} == {2}


def test_what_coding_agents_always_send(http):
    say = [("system", "A\n\nB"), ("user", "C\n\nD\n\nE")]
    conversation = [{"role": role, "content": text} for role, text in say]
    roles = {"B": "developer", "C": "user", "D": "developer", "E": "user"}
    search = {"type": "web_search", "external_web_access": False}
    codex = {
        "instructions": "A",
        "input": [
            {"type": "message", "role": r, "content": [{"type": "input_text", "text": t}]} for t, r in roles.items()
        ],
        "tools": [*TOOLS[RESPONSES], search],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
    }
    wanted = prompt_of(http, CHAT, messages=conversation, tools=TOOLS[CHAT])
    assert prompt_of(http, RESPONSES, **codex) == wanted
    assert reply(http, RESPONSES, **codex)["warnings"] == ["tools[1] was left out: the server has no web_search."]

    def blocks(*texts):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]

    claude = {
        "system": blocks("x-anthropic-billing-header: cch=1;", *"AB"),
        "messages": user(*blocks(*"CDE")),
        "tools": [TOOLS[MESSAGES][0] | {"cache_control": {"type": "ephemeral"}}],
        "metadata": {"user_id": "a"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert prompt_of(http, MESSAGES, suffix="?beta=true", **claude) == wanted
    assert reply(http, MESSAGES, **claude)["warnings"] == []


def test_a_required_call_goes_before_the_form_and_keeps_its_namespace(http):
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": TOOLS[RESPONSES]}]
    ask = {"tools": tools, "tool_choice": "required", "text": {"format": {"type": "json_object"}}}
    with wanting(CALL.replace("weather", "sky.weather")):
        [call] = reply(http, RESPONSES, max_output_tokens=200, **ask)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    ask = {"tools": TOOLS[CHAT], "tool_choice": "required", "response_format": {"type": "json_object"}}
    with wanting(CALL):
        [choice] = reply(http, CHAT, messages=HELLO, max_tokens=200, **ask)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "weather"


@pytest.mark.parametrize(
    ("route", "types"),
    [
        (RESPONSES, response_create_params.ResponseCreateParamsStreaming),
        (MESSAGES, message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_every_field_of_the_clients_is_known(http, route, types):
    counting = "/input_tokens" if route == RESPONSES else "/count_tokens"
    for name in [*types.__annotations__, "temprature"]:
        answer = post(http, route, counting, **{name: [[7]]})
        assert answer.status_code in (200, 400), answer.text
        assert ("is unknown" in answer.text) == (name == "temprature"), name


BAD_IMAGE = {"type": "input_image", "image_url": "/etc/hostname"}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": "A " * 3000, "stream": True}, "input"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "apply_patch"}]}, "tools[0]"),
        (RESPONSES, {"input": user({"type": "input_image", "file_id": "a"})}, "input[0].content[0]"),
        (RESPONSES, {"input": [*HELLO, *user(BAD_IMAGE)], "instructions": "A"}, "input[1].content[0]"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        (MESSAGES, {"tools": [TOOLS[MESSAGES][0] | {"defer_loading": True}]}, "tools[0].defer_loading"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (
            MESSAGES,
            {"messages": user({"type": "image", "source": {"type": "file"}})},
            "messages[0].content[0].source.type",
        ),
        (
            MESSAGES,
            {"system": "A", "messages": user({"type": "image", "source": {"type": "url", "url": "/etc/hostname"}})},
            "messages[0].content[0]",
        ),
    ],
)
def test_a_refusal_names_the_clients_own_field(http, route, fields, param):
    response = post(http, route, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text
    if route == MESSAGES:
        assert ErrorResponse.model_validate(response.json()).error.type == "invalid_request_error"


def test_the_key_and_the_limits_hold(models):
    http = client_of(models, max_body_bytes=1000)
    for response in http.post(RESPONSES), http.get(f"{RESPONSES}/resp_a"), http.delete(f"{RESPONSES}/resp_a"):
        assert response.status_code == 401
    failures = {
        "authentication_error": http.post(MESSAGES, headers={"x-api-key": "wrong"}),
        "request_too_large": post(http, MESSAGES, system="A" * 1000),
        "not_found_error": post(http, MESSAGES, model="other"),
    }
    assert [response.json()["error"]["type"] for response in failures.values()] == [*failures]
    assert [response.status_code for response in failures.values()] == [401, 413, 404]


def test_a_failure_within_a_stream_reaches_the_clients(responses, messages):
    def failing(self, outputs, whole=ResponseBuilder.whole):
        if outputs[0].finished:
            raise ZeroDivisionError
        return whole(self, outputs)

    endless = {"model": "tiny", "stream": True, "extra_body": {"ignore_eos": True}}
    with mock.patch.object(ResponseBuilder, "whole", failing):
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(responses.create(input="Hello", max_output_tokens=30, **endless))
        with pytest.raises(anthropic.APIError, match="ZeroDivisionError"):
            list(messages.create(messages=HELLO, max_tokens=30, **endless))


def test_responses_are_stored_unless_declined_and_until_deleted(http, responses):
    first = responses.create(**USUAL[RESPONSES], instructions="Only for this turn.")
    second = responses.create(**USUAL[RESPONSES], previous_response_id=first.id)
    said = [{"role": "assistant", "content": each.output_text} for each in (first, second)]
    wanted = prompt_of(http, CHAT, messages=[*HELLO, said[0], *HELLO, said[1], *HELLO])
    assert prompt_of(http, RESPONSES, previous_response_id=second.id) == wanted
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    for gone in first, responses.create(**USUAL[RESPONSES], store=False):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
    with pytest.raises(openai.NotFoundError, match=first.id) as refusal:
        responses.create(**USUAL[RESPONSES], previous_response_id=second.id)
    assert refusal.value.param == "previous_response_id"


def test_a_reference_stands_for_its_stored_item(http, responses):
    ask = {"tools": TOOLS[RESPONSES], "enable_thinking": True}
    with wanting(*SCRIPT):
        first = reply(http, RESPONSES, max_output_tokens=300, **ask)
    items = first["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"} for call in items[2:]]
    whole, short = ({"input": [*HELLO, *said, *results], **ask} for said in (items, references))
    assert prompt_of(http, RESPONSES, **short) == prompt_of(http, RESPONSES, **whole)
    twice = post(http, RESPONSES, input=[*references, references[0]])
    assert (twice.status_code, twice.json()["error"]["message"].count("input[4]")) == (400, 1)

    sequels = [reply(http, RESPONSES, **each)["id"] for each in (whole, short)]
    responses.delete(first["id"])
    assert post(http, RESPONSES, **short).status_code == 404
    of_whole, of_short = (prompt_of(http, RESPONSES, previous_response_id=each) for each in sequels)
    assert of_short == of_whole


def test_the_store_keeps_to_its_bytes_and_yields_to_a_large_body(models):
    http = client_of(models, max_stored_bytes=500_000, max_body_seconds=5)

    def sized(num_bytes, **fields):
        return reply(http, RESPONSES, input=[HELLO[0] | {"id": "x" * num_bytes}], max_output_tokens=1, **fields)

    def stored(*replies):
        return [http.get(f"{RESPONSES}/{one['id']}", headers={"x-api-key": KEY}).is_success for one in replies]

    first, other = sized(200_000), sized(200_000)
    second = sized(200_000, previous_response_id=first["id"])
    assert stored(first, other, second) == [True, False, True]
    third = sized(200_000, previous_response_id=second["id"])
    assert not third["store"] and "--max-stored-bytes" in third["warnings"][0]
    assert stored(first, second, third) == [True, True, False]
    reply(http, CHAT, messages=HELLO, user="x" * 2_150_000)  # parsing it takes nearly all that there is
    assert stored(first, second) == [False, False]
