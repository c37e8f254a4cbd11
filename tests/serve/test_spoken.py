"""Speech and the Realtime WebSocket, from a real process on loopback through the official client."""

import base64
import json
import time

import httpx2
import numpy as np
import openai
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from conformance import MEDIA, ROOT
from conformance.checkpoint import build
from protocol.tones import TONE, decoded
from serve.process import KEY, serving

SPEECH = ROOT / "minicpm-o-2.6-speech"
HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = {"model": "tiny", "max_tokens": 2, "temperature": 0, "seed": 0}
# Left to themselves, random weights write control characters, which nobody can say. This seed keeps the speech short.
SPOKEN = BRIEF | {
    "messages": HELLO,
    "modalities": ["text", "audio"],
    "max_tokens": 8,
    "extra_body": {"guided_choice": ["A"]},
    "seed": 3,
}
PCM = (TONE * 32768).round().astype("<i2").tobytes()
IMAGE = "data:image/png;base64," + base64.b64encode((MEDIA / "tiny.png").read_bytes()).decode()
EVENT = TypeAdapter(RealtimeServerEvent)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model = build(SPEECH, tmp_path_factory.mktemp("model"))
    flags = [model, "--device", "cpu", "--dtype", "float32", "--served-model-name", "tiny", "--api-key", KEY]
    flags += ["--max-model-len", "4096", "--max-body-bytes", "1m", "--max-concurrent-requests", "3"]
    with serving(*flags, "--allowed-origins", "https://friend.example") as (_, http):
        url, plain = str(http.base_url.join("/v1")), httpx2.Client(trust_env=False)
        sockets = url.replace("http", "ws", 1)
        with openai.OpenAI(
            base_url=url, websocket_base_url=sockets, api_key=KEY, max_retries=0, http_client=plain
        ) as client:
            yield client


@pytest.fixture
def live(client):
    with client.realtime.connect(model="tiny") as connection:
        assert connection.recv().type == "session.created"
        yield connection


def until(connection, kind):
    """Each event must fit the client's own types."""
    events = []
    while not events or events[-1].type != kind:
        events.append(EVENT.validate_json(connection.recv_bytes()))
        assert kind == "error" or events[-1].type != "error", events[-1]
    return events


def say(connection, *parts):
    connection.conversation.item.create(item={"type": "message", "role": "user", "content": list(parts)})


def joined(events, kind):
    return [event.delta for event in events if event.type == f"response.{kind}.delta"]


def test_a_spoken_answer_can_be_referred_to(client):
    create = client.chat.completions.create
    reply = create(audio={"voice": "alloy", "format": "flac"}, **SPOKEN)
    audio = reply.choices[0].message.audio
    container, samples = decoded(base64.b64decode(audio.data))
    assert (container, samples.any(), audio.expires_at > time.time()) == ("flac", True, True)
    assert (audio.transcript, reply.choices[0].message.content) == ("A", None)
    assert any("'alloy' was ignored" in warning for warning in reply.warnings)

    def prompt_after(**answer):
        messages = [*HELLO, {"role": "assistant", **answer}, *HELLO]
        return create(messages=messages, extra_body={"return_token_ids": True}, **BRIEF).prompt_token_ids

    assert prompt_after(audio={"id": audio.id}) == prompt_after(content=audio.transcript) != prompt_after(content="")
    with pytest.raises(openai.BadRequestError, match="unknown or has expired"):
        prompt_after(audio={"id": "audio_other"})


def test_a_stream_carries_bare_samples(client):
    asked = {"stream": True, **SPOKEN}
    chunks = list(client.chat.completions.create(audio={"voice": "default", "format": "pcm16"}, **asked))
    pieces = [piece for chunk in chunks if (piece := chunk.choices[0].delta.to_dict().get("audio"))]
    assert ["id" in piece for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert "expires_at" in pieces[-1]
    assert "".join(piece["transcript"] for piece in pieces) == "A"
    streamed = np.frombuffer(b"".join(base64.b64decode(piece["data"]) for piece in pieces), "<i2")
    whole = client.chat.completions.create(audio={"voice": "default", "format": "wav"}, **SPOKEN).choices[0].message
    assert streamed.any()
    np.testing.assert_allclose(streamed / 32768, decoded(base64.b64decode(whole.audio.data))[1], atol=1e-3)
    with pytest.raises(openai.BadRequestError, match=r"audio\.format must be pcm16"):
        client.chat.completions.create(audio={"voice": "default", "format": "mp3"}, **asked)


def test_speech_equals_the_authors_waveform(client):
    cases = json.loads((SPEECH / "speech.json").read_text(encoding="utf-8"))
    plain = [case for case in cases if all(isinstance(message["content"], str) for message in case["messages"])]
    case = min(plain, key=lambda case: case["waveform"]["samples"])
    extras = {"messages": case["messages"], "temperature": 0, "mm_processor_kwargs": case.get("mm_processor_kwargs")}
    reply = client.audio.speech.create(
        model="tiny", input=case["text"], voice="ash", response_format="wav", extra_body=extras
    )
    samples = decoded(reply.content)[1]
    assert len(samples) == case["waveform"]["samples"]
    assert samples[::1000] == pytest.approx(np.clip(case["waveform"]["every_1000th"], -1, 1), abs=1e-3)
    assert reply.response.headers["content-type"] == "audio/wav"
    assert "'ash' was ignored" in json.loads(reply.response.headers["x-omnizoo-warnings"])[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [("input", " "), ("input", "a" * 4097), ("speed", 2), ("response_format", "ogg"), ("instructions", "Sing")],
)
def test_speech_refuses_what_it_cannot_do(client, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        client.audio.speech.create(**{"model": "tiny", "input": "Hi", "voice": "default", name: value})
    assert caught.value.param == name


def test_a_voice_sample_passes_the_media_guard(client):
    messages = [{"role": "system", "content": [{"type": "audio", "audio": str(MEDIA / "short.flac")}]}]
    with pytest.raises(openai.BadRequestError, match="allowed-local-media-path"):
        client.audio.speech.create(model="tiny", input="Hi", voice="default", extra_body={"messages": messages})


def test_realtime_hears_the_same_however_the_audio_is_cut(client):
    def answer(piece_bytes, pcm=PCM):
        with client.realtime.connect(model="tiny") as live:
            settings = {"output_modalities": ["text"], "max_output_tokens": 6, "temperature": 0}
            live.session.update(session={"type": "realtime", "instructions": "Be brief.", **settings})
            say(live, {"type": "input_image", "image_url": IMAGE}, {"type": "input_text", "text": "What is it?"})
            for start in range(0, len(pcm), piece_bytes):
                live.input_audio_buffer.append(audio=base64.b64encode(pcm[start : start + piece_bytes]).decode())
            live.input_audio_buffer.commit()
            live.response.create()
            events = until(live, "response.done")
        response = events[-1].response
        assert "input_audio_buffer.committed" in [event.type for event in events]
        assert (response.status, response.usage.output_tokens) == ("incomplete", 6)
        assert "".join(joined(events, "output_text")) == response.output[0].content[0].text
        return response.output[0].content[0].text, response.usage.input_tokens

    whole = answer(len(PCM))
    assert whole == answer(4801)
    assert answer(len(PCM), PCM[:48_002])[1] < whole[1]


def test_realtime_speaks(live):
    say(live, {"type": "input_text", "text": "Hello"})
    live.response.create(response={"max_output_tokens": 2, "temperature": 0, "audio": {"output": {"voice": "marin"}}})
    events = until(live, "response.done")
    assert np.frombuffer(b"".join(map(base64.b64decode, joined(events, "output_audio"))), "<i2").any()
    assert "".join(joined(events, "output_audio_transcript")) == events[-1].response.output[0].content[0].transcript
    assert "'marin' was ignored" in events[-1].warnings[0]


def test_a_cancelled_response_leaves_the_conversation_usable(live):
    say(live, {"type": "input_text", "text": "Hello"})
    live.response.create(response={"temperature": 0})
    until(live, "response.output_audio_transcript.delta")
    live.response.create()
    assert "in progress" in until(live, "error")[-1].error.message
    live.response.cancel()
    say(live, {"type": "input_audio", "audio": base64.b64encode(PCM).decode()})
    live.response.create(response={"output_modalities": ["text"], "max_output_tokens": 2, "temperature": 0})
    first, second = (until(live, "response.done")[-1].response for _ in range(2))
    assert (first.status, second.status) == ("cancelled", "incomplete")
    assert second.usage.input_tokens > first.usage.input_tokens


def test_realtime_answers_what_it_cannot_do_with_an_error(live):
    local = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_image", "image_url": str(MEDIA / "tiny.png")}],
    }
    for kind, fields, complaint in [
        ("conversation.item.delete", {"item_id": "a"}, "not supported"),
        (
            "session.update",
            {"session": {"audio": {"input": {"turn_detection": {"type": "server_vad"}}}}},
            "detect turns",
        ),
        ("session.update", {"session": {"audio": {"output": {"format": {"type": "audio/pcmu"}}}}}, "output.format"),
        ("session.update", {"session": {"tracing": "auto"}}, "session.tracing"),
        ("response.create", {"response": {"conversation": "none"}}, "response.conversation"),
        ("response.cancel", {}, "No such response"),
        ("input_audio_buffer.append", {"audio": "not base64"}, "must be base64"),
        ("input_audio_buffer.commit", {}, "empty"),
        ("conversation.item.create", {"item": local}, "allowed-local-media-path"),
    ]:
        live.send({"type": kind, "event_id": "mine", **fields})
        [event] = until(live, "error")
        assert complaint in event.error.message
        assert event.error.event_id == "mine"


def test_the_socket_is_guarded_like_other_routes(client):
    def opened(key=KEY, model="tiny", **options):
        protocols = ["realtime", f"openai-insecure-api-key.{key}"] if key else None
        return connect(
            f"{client.websocket_base_url}/realtime?model={model}", subprotocols=protocols, proxy=None, **options
        )

    def refusal(**options):
        with pytest.raises(InvalidStatus) as caught, opened(**options):
            pass
        return caught.value.response.status_code

    assert [refusal(key=None), refusal(key="wrong"), refusal(model="other")] == [401, 401, 404]
    assert [refusal(origin="https://stranger.example"), refusal(origin="null")] == [403, 403]
    own = f"http://127.0.0.1:{client.base_url.port}"
    with opened(origin=own) as socket, opened(origin="https://friend.example"), opened():
        assert (socket.subprotocol, json.loads(socket.recv())["type"]) == ("realtime", "session.created")
        assert refusal() == 429
        socket.send("{")
        assert "not valid JSON" in socket.recv()
        with pytest.raises(ConnectionClosed):
            socket.send(" " * 2**21)
            socket.recv()
