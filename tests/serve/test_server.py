"""`omnizoo serve` as a real process on loopback, through the official client."""

import base64
import io
import json
import re
import signal
import time

import httpx2
import jsonschema
import numpy as np
import openai
import pytest
import safetensors.torch
import torch
from prometheus_client.parser import text_string_to_metric_families

from conformance import MEDIA, TOLERANCE, pack
from serve.process import KEY, serving

QWEN = pack("qwen2-vl")
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True, "n": 4}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions


@pytest.fixture(scope="module")
def http():
    model = QWEN.model
    adapters = [f"{name}={model}/adapters/{name}" for name in QWEN.adapters]
    flags = ["--model", model, "--tokenizer", model, "--device", "cpu", "--api-key", "other", KEY]
    flags += ["--max_model_len", "8000", "--trust-remote-code", "--disable-frontend-multiprocessing"]
    flags += ["--limit-mm-per-prompt.video", "1", "--served-model-name", "tiny", "--lora-modules", *adapters]
    with serving(*flags, "--allowed-local-media-path", MEDIA, "--max-body-bytes", "4m", "--dtype", "float32") as served:
        yield served[1]


@pytest.fixture(scope="module")
def client(http):
    plain = httpx2.Client(trust_env=False)
    with openai.OpenAI(
        base_url=str(http.base_url.join("/v1")), api_key=KEY, max_retries=0, http_client=plain
    ) as client:
        yield client


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def encoded(data):
    return base64.b64encode(data).decode()


def picture(name="square.png"):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded((MEDIA / name).read_bytes())}"}}


def metric(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}")


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_chat_gives_the_authors_answer(client):
    def spelt(part):
        return picture(part["file"]) if part["type"] == "image" else part

    case = next(c for c in QWEN.cases.values() if c.is_chat and "'image'" in str(c.fields["messages"]))
    messages = [
        m if isinstance(m["content"], str) else {**m, "content": [*map(spelt, m["content"])]}
        for m in case.fields["messages"]
    ]
    wanted = case.fields["output_token_ids"]
    extras = {
        "ignore_eos": True,
        "repetition_penalty": 1,
        "return_token_ids": True,
        "mm_processor_kwargs": case.options,
    }
    reply = client.chat.completions.create(
        model=case.adapter or "tiny",
        messages=messages,
        temperature=0,
        max_tokens=len(wanted),
        logprobs=True,
        top_logprobs=2,
        extra_body=extras,
    )
    assert reply.choices[0].token_ids == wanted
    steps = reply.choices[0].logprobs.content
    assert [step.logprob for step in steps] == pytest.approx(case.fields["logprobs"], abs=TOLERANCE)
    assert {len(step.top_logprobs) for step in steps} == {2}


def test_a_stream_adds_up_to_the_whole_answer(client):
    request = {"model": "tiny", "messages": asking(picture()), "n": 2, "seed": 1, "temperature": 1, "max_tokens": 8}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [piece.finish_reason for piece in own if piece.finish_reason] == [choice.finish_reason]
    assert (len(whole.choices), last.choices, last.usage.total_tokens) == (2, [], whole.usage.total_tokens)


def test_completions_take_several_prompts_and_echo_them(client):
    request = {"model": "tiny", "prompt": ["One", "Two three"], "max_tokens": 3, "echo": True, "logprobs": 1}
    whole = client.completions.create(**request, temperature=0)
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, temperature=0, stream=True)]
    for choice, prompt in zip(whole.choices, request["prompt"], strict=True):
        assert choice.text.startswith(prompt)
        assert choice.text == "".join(chunk.text for chunk in chunks if chunk.index == choice.index)
        assert choice.logprobs.token_logprobs[0] is None
    assert sum(len(choice.logprobs.tokens) for choice in whole.choices) == whole.usage.total_tokens


def test_adapters_are_models(client):
    assert [model.id for model in client.models.list()] == ["tiny", *QWEN.adapters]
    replies = [client.completions.create(model=m, prompt="A", max_tokens=1, logprobs=1) for m in ("tiny", "plain")]
    assert len({max(reply.choices[0].logprobs.top_logprobs[0].values()) for reply in replies}) == 2
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="absent", prompt="A")


def test_tokenize_counts_what_chat_runs(http):
    frames = {"type": "video", "video": [picture("frame0.png")["image_url"]["url"], (MEDIA / "frame1.png").as_uri()]}
    body = {"messages": asking(picture("large.png"), frames), "mm_processor_kwargs": {"max_pixels": 28 * 28 * 16}}
    counted = http.post("/tokenize", json=body).raise_for_status().json()
    assert counted["count"] == http.post(CHAT, json={**body, "max_tokens": 1}).json()["usage"]["prompt_tokens"]
    assert [(item["kind"], 0 < item["tokens"] <= 16) for item in counted["items"]] == [("image", True), ("video", True)]
    tokens = http.post("/tokenize", json={"prompt": "Grüße"}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "Grüße"


def test_embeddings_arrive_as_safetensors_or_npy(http):
    def saved(save):
        save(file := io.BytesIO())
        return encoded(file.getvalue())

    def answer(payload):
        body = {"messages": asking({"type": "image_embeds", "image_embeds": payload}), "max_tokens": 2}
        return http.post(CHAT, json={**body, "temperature": 0, "logprobs": True}).json()

    rows = torch.linspace(-1, 1, 4 * QWEN.json("files/config.json")["hidden_size"]).view(4, -1)
    both = safetensors.torch.save({"image_embeds": rows, "image_grid_thw": torch.tensor([[1, 4, 4]])})
    as_npy = answer({"image_embeds": saved(lambda file: np.save(file, rows.numpy())), "image_grid_thw": [1, 4, 4]})
    tokens = [[s["token"] for s in r["choices"][0]["logprobs"]["content"]] for r in (answer(encoded(both)), as_npy)]
    assert tokens[0] == tokens[1]
    assert "--enable-mm-embeds" in answer(saved(lambda file: torch.save(rows, file)))["error"]["message"]


def test_structured_answers_and_tool_calls(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False

    def ask(**fields):
        return client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=200, **fields)

    assert ask(extra_body={"guided_choice": ["yes", "no"]}).choices[0].message.content in ("yes", "no")
    assert re.fullmatch(
        r"\d{3}", ask(extra_body={"structured_outputs": {"regex": r"\d{3}"}}).choices[0].message.content
    )
    formatted = ask(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
    assert json.loads(formatted.choices[0].message.content) in ({"ok": True}, {"ok": False})
    tools = {"tools": [{"type": "function", "function": {"name": "mark", "parameters": schema}}]}
    required = ask(**tools, tool_choice="required", parallel_tool_calls=False).choices[0]
    assert (required.finish_reason, required.message.tool_calls[0].function.name) == ("tool_calls", "mark")
    chunks = list(ask(**tools, tool_choice={"type": "function", "function": {"name": "mark"}}, stream=True))
    (call,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (call.index, [*json.loads(call.function.arguments)], chunks[-1].choices[0].finish_reason) == (
        0,
        ["ok"],
        "stop",
    )


def test_unknown_fields_come_back_as_warnings(client):
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 1, "extra_body": {"temprature": 0}}
    streamed = list(client.chat.completions.create(**request, stream=True))
    for reply in (client.chat.completions.create(**request), streamed[0]):
        assert reply.warnings == ["The field 'temprature' is unknown, and was ignored. Did you mean 'temperature'?"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", 3),
        ("n", "two"),
        ("max_completion_tokens", 0),
        ("top_logprobs", 2),
        ("logit_bias", {"99999999": 1}),
        ("stop", ["x"] * 65),
        ("chat_template", "{{ 1 }}"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("modalities", ["text", "audio"]),
        ("mm_processor_kwargs", {"max_pixel": 5}),
        ("mm_processor_kwargs", {"max_pixels": "many"}),
        ("media_io_kwargs", {"video": {"fps": -1}}),
        ("guided_regex", "("),
        ("response_format", {"type": "xml"}),
        ("tools", [5]),
        ("messages", []),
        ("messages", [{"role": "user", "content": "\ud800"}]),
        ("messages", [{"role": "user", "content": "word " * 500_000}]),
        ("messages", asking({"type": ["image"]})),
        ("messages", asking({"type": "image_url", "image_url": picture()["image_url"]["url"][:202]})),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_is_400_and_names_its_field(http, field, value, stream):
    response = http.post(CHAT, content=json.dumps({"messages": HELLO, "max_tokens": 1, "stream": stream, field: value}))
    assert response.status_code == 400, response.text
    assert (response.json()["error"]["param"], response.json()["error"]["type"]) == (field, "BadRequestError")


@pytest.mark.parametrize("route", [CHAT, "/v1/completions", "/tokenize"])
def test_no_odd_value_is_the_servers_fault(http, route):
    names = (
        "model messages prompt seed stop logit_bias logprobs top_logprobs top_k priority cache_salt tools tool_choice"
    )
    names += " response_format structured_outputs guided_json stream_options media_io_kwargs chat_template_kwargs"
    names += (
        " temperature top_p n max_tokens min_tokens repetition_penalty no_repeat_ngram_size functions function_call"
    )
    values = [
        10**30,
        10**400,
        True,
        "\ud800",
        [[]],
        [None],
        [{"role": "user", "content": [{"text": {}}]}],
        {"type": [], "self": 1},
    ]
    usual = {"max_tokens": 1, **({"prompt": "A"} if route == "/v1/completions" else {"messages": HELLO})}
    bodies = [json.dumps({**usual, name: value}) for name in names.split() for value in values]
    assert [body for body in bodies if http.post(route, content=body).status_code >= 500] == []


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "JSON"),
        (b"[]", 400, "object"),
        (b"[" * 66 + b"]" * 66, 400, "nested"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * 4_000_001, 413, "--max-body-bytes"),
        ([b" " * 1_000_000] * 5, 413, "--max-body-bytes"),
    ],
    ids=range(6),
)
def test_bodies_have_limits(http, body, status, cause):
    error = http.post(CHAT, content=body).json()["error"]
    assert (error["code"], cause in error["message"]) == (status, True)


def test_the_key_guards_all_but_health_and_the_page(http):
    wrong = {"Authorization": "Bearer wrong"}
    for path in ("/v1/models", "/metrics", "/version", "/info", "/openapi.json"):
        assert (http.get(path, headers=wrong).status_code, http.get(path).status_code) == (401, 200)
    assert {http.post(path, headers=wrong).status_code for path in (CHAT, "/tokenize", "/detokenize")} == {401}
    assert {http.get(path, headers=wrong).status_code for path in ("/health", "/")} == {200}
    assert http.get("/absent").json()["error"]["code"] == 404
    assert http.post(CHAT, headers={"Sec-Fetch-Site": "cross-site", "Origin": "https://a.test"}).status_code == 403


def test_the_openapi_document_describes_the_bodies(http):
    document = http.get("/openapi.json").json()

    def is_valid(path, body):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(body)

    assert is_valid(CHAT, {"messages": HELLO, "temperature": 0.5, "stream_options": {"include_usage": True}})
    assert is_valid("/tokenize", {"prompt": "A", "add_special_tokens": False})
    for mistake in ({"temperature": "hot"}, {"stream_options": {"include_usage": 1}}, {"use_beam_search": True}):
        assert not is_valid(CHAT, {"messages": HELLO, **mistake})


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts(http, stream):
    tokens, answers = metric(http, "generation_tokens_total"), metric(http, "request_success_total")
    if stream:
        with http.stream("POST", CHAT, json={**ENDLESS, "stream": True}) as response:
            next(response.iter_lines())
    else:
        with pytest.raises(httpx2.ReadTimeout):
            http.post(CHAT, json=ENDLESS, timeout=httpx2.Timeout(10, read=0.3))
    wait_until(lambda: metric(http, "request_success_total") == answers + 4)
    wait_until(lambda: metric(http, "num_requests_running") + metric(http, "num_requests_waiting") == 0)
    assert metric(http, "generation_tokens_total") - tokens < 4 * 7000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [("/v1/responses", {"input": HELLO}), ("/v1/messages", {"messages": HELLO, "max_tokens": 32_000})],
)
def test_the_other_apis_are_counted_and_aborted_too(http, route, fields, stream):
    names = "prompt_tokens_total", "generation_tokens_total", "request_success_total"
    prompts, tokens, answers = (metric(http, name) for name in names)
    body = {**fields, "ignore_eos": True, "stream": stream}
    if stream:
        with http.stream("POST", route, json=body) as response:
            assert next(response.iter_lines()).startswith("event: ")
    else:
        with pytest.raises(httpx2.ReadTimeout):
            http.post(route, json=body, timeout=httpx2.Timeout(10, read=0.3))
    wait_until(lambda: metric(http, "request_success_total") == answers + 1)
    wait_until(lambda: metric(http, "num_requests_running") + metric(http, "num_requests_waiting") == 0)
    assert metric(http, "generation_tokens_total") - tokens < 7000
    if stream:
        count = http.post("/tokenize", json={"messages": HELLO}).json()["count"]
        assert metric(http, "prompt_tokens_total") - prompts == count


def test_a_full_queue_is_429_and_sigterm_drains(tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"model: {QWEN.model}\nmax-concurrent-requests: 1\nport: 1\n")
    with serving("--config", config, "--disable-fastapi-docs", OMNIZOO_API_KEY=KEY) as (process, http):
        assert http.get("/openapi.json").status_code == 404
        assert http.get("/version", headers={"Authorization": ""}).status_code == 401
        with http.stream("POST", CHAT, json={**ENDLESS, "max_tokens": 500, "stream": True}) as response:
            assert http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 429
            process.send_signal(signal.SIGTERM)
            events = response.read().decode()
        assert (events.count('"finish_reason": "length"'), events.endswith("data: [DONE]\n\n")) == (4, True)
        assert process.wait(30) == 0


def test_a_model_without_speech_answers_in_writing_only(client):
    with pytest.raises(openai.BadRequestError, match="cannot speak"):
        client.audio.speech.create(model="tiny", input="Hello", voice="default")
    sockets = client.with_options(websocket_base_url=str(client.base_url).replace("http", "ws", 1))
    with sockets.realtime.connect(model="tiny") as live:
        assert live.recv().session.output_modalities == ["text"]
        live.response.create(response={"output_modalities": ["audio"]})
        assert "cannot speak" in live.recv().error.message
        parts = [
            {"type": "input_image", "image_url": picture()["image_url"]["url"]},
            {"type": "input_text", "text": "What is this?"},
        ]
        live.conversation.item.create(item={"type": "message", "role": "user", "content": parts})
        live.response.create(response={"max_output_tokens": 5, "temperature": 0})
        response = next(event for event in live if event.type in ("response.done", "error")).response
    whole = client.chat.completions.create(model="tiny", messages=asking(picture()), max_tokens=5, temperature=0)
    assert response.output[0].content[0].text == whole.choices[0].message.content
    assert response.usage.input_tokens == whole.usage.prompt_tokens
