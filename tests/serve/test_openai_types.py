"""Every request that the official client's types allow is honoured, harmless, or refused with a reason."""

import base64
import io
import json
from typing import get_args, get_type_hints

import PIL.Image
import pytest
from openai.types import chat, completion_create_params
from starlette.testclient import TestClient

from conformance import MEDIA, pack
from omnizoo import EngineArgs
from omnizoo.serve.app import build_app
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "mark", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOL = {"type": "function", "function": FUNCTION}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
# Each field, at values that ask for something.
TAKEN = {
    "model": ["tiny"],
    "messages": [HELLO],
    "prompt": ["A", ["A", "B"], [5, 6], [[5], [6]]],
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [-2],
    "presence_penalty": [2],
    "function_call": ["none", "auto"],
    "functions": [[FUNCTION]],
    "logit_bias": [{"5": -100}],
    "logprobs": [None],
    "top_logprobs": [0],
    "max_completion_tokens": [1],
    "max_tokens": [1],
    "metadata": [{"a": "b"}],
    "modalities": [["text"]],
    "n": [2],
    "parallel_tool_calls": [False],
    "prediction": [{"type": "content", "content": "Hi"}],
    "prompt_cache_key": ["a"],
    "prompt_cache_options": [{"mode": "explicit"}],
    "prompt_cache_retention": ["24h"],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "safety_identifier": ["a"],
    "seed": [-(2**63), 2**63 - 1],
    "service_tier": ["flex"],
    "stop": ["a", ["a", "b"], []],
    "store": [False],
    "stream": [False],
    "stream_options": [None],
    "temperature": [0, 2],
    "tool_choice": ["none", "auto"],
    "tools": [[TOOL], []],
    "top_p": [0, 1],
    "user": ["a"],
    "verbosity": ["medium"],
}
WARNED_OF = {"store": [True], "moderation": [{"model": "any"}]}
REFUSED = {
    "audio": [{"voice": "alloy", "format": "wav"}],
    "best_of": [2],
    "reasoning_effort": ["high"],
    "suffix": ["end"],
    "tools": [[{"type": "custom", "custom": {"name": "a"}}]],
    "verbosity": ["low"],
    "web_search_options": [{}],
}


@pytest.fixture(scope="module")
def http():
    settings = ServerSettings(served_model_name=["tiny"], enable_log_requests=False)
    models = ServedModels(EngineArgs(pack("qwen2-vl").model), settings)
    with models.front:
        yield TestClient(build_app(models, settings, MediaGuard(settings, None)))


def reply(http, messages=HELLO, **fields):
    response = http.post(CHAT, json={"messages": messages, "max_tokens": 1, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def encoded(*pages, form):
    pages[0].save(file := io.BytesIO(), form, **{"save_all": True, "append_images": pages[1:]} if pages[1:] else {})
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("route", "types", "usual"),
    [
        (CHAT, chat.completion_create_params.CompletionCreateParamsStreaming, {"messages": HELLO}),
        ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming, {"prompt": "A"}),
    ],
)
def test_each_field(http, route, types, usual):
    def answers(name, table):
        return [http.post(route, json={**usual, "max_tokens": 1, name: value}).json() for value in table.get(name, ())]

    for name in get_type_hints(types):
        assert name in {*TAKEN, *WARNED_OF, *REFUSED}, f"The client has a new field, {name}. Decide what it does."
        for answer in answers(name, TAKEN):
            assert answer.get("warnings") == [], (name, answer)
        for answer in answers(name, WARNED_OF):
            assert answer["warnings"][0].startswith(f"{name} has no effect")
        for answer in answers(name, REFUSED):
            assert (answer["error"]["code"], answer["error"]["param"]) == (400, name)


def test_each_role_and_part(http):
    call = {"name": "mark", "arguments": "{}"}
    text = {"type": "text", "text": "Hi", **BREAKPOINT}
    picture = "data:image/png;base64," + encoded(PIL.Image.new("RGB", (56, 56)), form="PNG")
    details = get_args(get_type_hints(chat.chat_completion_content_part_image_param.ImageURL)["detail"])
    details += (None,)  # as clients write a field that is not set
    messages = [
        {"role": "system", "content": [text], "name": "a"},
        {"role": "developer", "content": [text]},
        *user(
            text, *({"type": "image_url", "image_url": {"url": picture, "detail": d}, **BREAKPOINT} for d in details)
        ),
        {"role": "assistant", "content": None, "refusal": "Never", "audio": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Not today"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Marked"}]},
        {"role": "assistant", "function_call": call},
        {"role": "function", "name": "mark", "content": "Again"},
    ]
    answer = reply(http, messages, return_token_ids=True)
    prompt = http.post("/detokenize", json={"tokens": answer["prompt_token_ids"]}).json()["prompt"]
    assert all(words in prompt for words in ("Never", "Not today", "Marked", "Again")) and prompt.count('"mark"') == 2
    assert (answer["warnings"], len(answer["items"])) == ([], len(details))


def test_low_detail_shrinks_and_every_route_gives_the_size(http):
    url = "data:image/png;base64," + encoded(PIL.Image.new("RGB", (1400, 700)), form="PNG")
    messages = user(*({"type": "image_url", "image_url": {"url": url, "detail": d}} for d in ("high", "low")))
    wanted = [
        {"kind": "image", "index": 0, "tokens": 50 * 25, "width": 1400, "height": 700},
        {"kind": "image", "index": 1, "tokens": 25 * 12, "width": 700, "height": 336},
    ]
    first_event = http.post(CHAT, json={"messages": messages, "max_tokens": 1, "stream": True}).text.split("\n")[0]
    tokenized = http.post("/tokenize", json={"messages": messages}).json()
    assert reply(http, messages)["items"] == json.loads(first_event[5:])["items"] == tokenized["items"] == wanted


def test_a_file_part_is_the_file_as_media(http):
    def tokens(part):
        return reply(http, user(part), return_token_ids=True)["prompt_token_ids"]

    pdf = encoded(*[PIL.Image.open(MEDIA / "tiny.png").convert("RGB")] * 2, form="PDF")
    url = f"data:application/pdf;base64,{pdf}"
    wanted = tokens({"type": "image_url", "image_url": {"url": url}})
    assert tokens({"type": "file", "file": {"filename": "a.pdf", "file_data": url}}) == wanted
    assert tokens({"type": "file", "file": {"file_data": pdf}}) == wanted
    for file, cause in [({"file_id": "file-1"}, "file_id"), ({"filename": "a.wav", "file_data": pdf}, "audio")]:
        error = http.post(CHAT, json={"messages": user({"type": "file", "file": file})}).json()["error"]
        assert (error["code"], cause in error["message"]) == (400, True)


def test_the_older_spelling_of_tools_gets_its_own_kind_of_answer(http):
    [choice] = reply(http, functions=[FUNCTION], function_call={"name": "mark"}, max_tokens=99)["choices"]
    call = choice["message"]["function_call"]
    assert (call["name"], json.loads(call["arguments"]), choice["message"].get("tool_calls")) == ("mark", {}, None)


def test_the_bytes_of_logprobs_add_up_to_the_text(http):
    [choice] = reply(http, guided_choice=["a😀é"], logprobs=True, max_tokens=20, logit_bias={"220": -100})["choices"]
    spelt = b"".join(bytes(step["bytes"]) for step in choice["logprobs"]["content"])
    assert spelt.removeprefix(b" ").startswith("a😀é".encode())


@pytest.mark.parametrize("path", ["/v1/files", "/v1/conversations", "/v1/embeddings", "/chat/completions"])
def test_a_route_that_is_not_served_says_so_whatever_the_body(http, path):
    for response in (http.post(path, files={"file": b"%PDF"}), http.post(path, json={}), http.get(path)):
        assert (response.status_code, f"{path} is not served" in response.json()["error"]["message"]) == (404, True)
