"""Thoughts and tagged calls through the official client. The server runs in this process, so its model has a script."""

import json

import openai
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from conformance import PUBLISHED, pack
from omnizoo import EngineArgs
from omnizoo.serve.app import build_app
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings
from sampling.scripted import HELLO, wanting

TEMPLATE = PUBLISHED / "qwen3.5-moe/published/chat_template.jinja"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n<parameter=city>\n12\n</parameter>\n"
    "</function>\n</tool_call>"
)
ASK = {"model": "tiny", "messages": HELLO, "temperature": 0}


@pytest.fixture(scope="module")
def http():
    """With the published template where that is at hand, and otherwise the pack's."""
    thinking = {"default_chat_template_kwargs": {"enable_thinking": True}}
    options = {"chat_template": TEMPLATE} if TEMPLATE.exists() else thinking
    settings = ServerSettings(served_model_name=["tiny"])
    models = ServedModels(EngineArgs(pack("qwen3.5").model, max_model_len=4096, **options), settings)
    with models.front:
        yield TestClient(build_app(models, settings, MediaGuard(settings, None)), "http://localhost")


@pytest.fixture(scope="module")
def create(http):
    return openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http).chat.completions.create


def test_usage_counts_what_was_drafted_from_a_prediction(create):
    text = "Quick brown foxes jump, vexed by my lazy dog."
    asked = ASK | {"prediction": {"type": "content", "content": text.replace("my", "the")}, "reasoning_effort": "none"}
    with wanting(text):
        reply = create(**asked)
        *_, last = create(**asked, stream=True, stream_options={"include_usage": True})
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text and details == last.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > reply.usage.completion_tokens / 2
    assert details.rejected_prediction_tokens > 0


def test_thoughts_come_apart_whole_and_streamed(create):
    with wanting(*"xyz", "</think>\n\nYes"):
        reply = create(**ASK)
        *chunks, last = create(**ASK, stream=True, stream_options={"include_usage": True})
        hidden = create(**ASK, extra_body={"include_reasoning": False})
    message, deltas = reply.choices[0].message, [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for key, wanted in {"reasoning": "xyz", "reasoning_content": "xyz", "content": "Yes"}.items():
        assert getattr(message, key) == "".join(delta.get(key, "") for delta in deltas) == wanted
    assert hidden.choices[0].message.to_dict() == {"role": "assistant", "content": "Yes"}
    assert {each.usage.completion_tokens_details.reasoning_tokens for each in (reply, last, hidden)} == {3}


@pytest.mark.parametrize(
    ("fields", "thoughts"),
    [
        ({"reasoning_effort": "none"}, None),
        ({"enable_thinking": False}, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"thinking_token_budget": 2}, "xx"),
    ],
)
def test_each_switch(create, fields, thoughts):
    with wanting(*"x" * 9):
        message = create(**ASK, max_tokens=4, extra_body=fields).choices[0].message
    assert (message.reasoning, message.content) == (thoughts, "x" if thoughts else "xxxx")


def test_completions_keep_their_text_whole(http):
    with wanting("a</think>b"):
        assert http.post("/v1/completions", json={"prompt": "<think>\n"}).json()["choices"][0]["text"] == "a</think>b"


def test_a_call_and_its_thoughts_go_back_as_the_model_wrote_them(http, create):
    script = f"Hm\n</think>\n\nWait.\n\n{CALL}"
    with wanting(script):
        [choice] = create(**ASK, tools=TOOLS).choices
        deltas = [chunk.choices[0].delta for chunk in create(**ASK, tools=TOOLS, stream=True)]
    [call], [streamed] = choice.message.tool_calls, [call for delta in deltas for call in delta.tool_calls or ()]
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"days": 2, "city": "12"})
    assert streamed.function.to_dict() == call.function.to_dict()
    assert choice.message.content == "".join(delta.content or "" for delta in deltas) == "Wait."
    messages = [*HELLO, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    tokens = http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    assert f"<think>\n{script}<|im_end|>" in http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_realtime_tells_thoughts_in_events_that_clients_know(http):
    item = {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    with http.websocket_connect("ws://localhost/v1/realtime") as socket, wanting(*"xyz"):
        socket.send_json({"type": "session.update", "session": {"instructions": "Be brief."}})
        socket.send_json({"type": "conversation.item.create", "item": item})
        socket.send_json({"type": "response.create", "response": {"thinking_token_budget": 2}})
        events = [socket.receive_json()]
        while events[-1]["type"] not in ("response.done", "error"):
            events.append(socket.receive_json())
    response = TypeAdapter(list[RealtimeServerEvent]).validate_python(events)[-1].response
    assert "".join(event.get("reasoning", "") for event in events) == "xy"
    assert response.output[0].content[0].text == "".join(event.get("delta", "") for event in events) == "z"
    assert response.usage.output_token_details.reasoning_tokens == 2
