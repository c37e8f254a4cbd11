"""Bodies into the engine's records, without a server."""

import copy

import pytest

from omnizoo import SamplingParams
from omnizoo.protocol import RequestError
from omnizoo.protocol.realtime import SessionOptions, read_item
from omnizoo.protocol.requests import ChatCompletionRequest, CompletionRequest, Policy
from omnizoo.protocol.spoken import Transcripts

HELLO = [{"role": "user", "content": "Hello"}]


def parsed(**fields):
    return ChatCompletionRequest.read({"messages": HELLO, **fields}).parse(Policy(SamplingParams(top_k=7)))


def test_a_batch_line_cannot_ask_for_speech():
    with pytest.raises(RequestError, match="Only the server"):
        parsed(modalities=["text", "audio"])


def test_null_counts_as_absent():
    request = parsed(top_k=None, stream=None, suffix=None, temprature=None, stream_options=None)
    assert (request.params.top_k, request.body.stream, request.warnings) == (7, False, [])


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"priority": True}, "priority", "priority must be a valid integer, not True."),
        ({"stream": "yes"}, "stream", "stream must be a valid boolean, not 'yes'."),
        ({"stream_options": 1}, "stream_options", "must be a JSON object"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "boolean"),
        ({"suffix": "end"}, "suffix", "suffix='end' is not supported: the model only continues a text. Leave it out."),
        (dict.fromkeys(map(str, range(128)), 1), None, "The body must be a JSON object of at most 128 fields"),
    ],
)
def test_a_mistake_names_its_field_and_its_cause(fields, param, message):
    with pytest.raises(RequestError) as caught:
        parsed(**fields)
    assert (caught.value.param, message in str(caught.value)) == (param, True)


def test_an_unknown_field_gets_the_nearest_name_at_any_depth():
    assert parsed(stream=True, stream_options={"include_usag": True}).warnings == [
        "The field 'stream_options.include_usag' is unknown, and was ignored. Did you mean 'include_usage'?"
    ]


def test_parsing_leaves_the_body_as_it_came():
    body = {"messages": [*HELLO, {"role": "assistant", "audio": {"transcript": "Hi"}}]}
    original = copy.deepcopy(body)
    [prompt] = ChatCompletionRequest.read(body).parse(Policy(SamplingParams(), Transcripts())).prompts
    assert (prompt.messages[1].parts, prompt.messages[1].fields, body) == (["Hi"], {}, original)


def test_prompts_times_n_are_bounded():
    policy = Policy(SamplingParams(), most_choices=4)
    assert len(CompletionRequest.read({"prompt": ["A", [5]], "n": 2}).parse(policy).prompts) == 2
    with pytest.raises(RequestError, match="more than 4 choices"):
        CompletionRequest.read({"prompt": ["A", [5]], "n": 3}).parse(policy)


def test_realtime_errors_give_the_whole_path():
    with pytest.raises(RequestError, match=r"^session\.audio\.output\.pitch=2 is not supported"):
        SessionOptions.read({"audio": {"output": {"pitch": 2}}}, "session")
    with pytest.raises(RequestError, match=r"^item\.content\[1\]\.text must be"):
        read_item({"role": "user", "content": [{"text": "Hi"}, {"text": 5}]})


def test_thinking_fields_that_the_first_release_passed_over_are_still_answered():
    assert parsed(thinking_token_budget=-1).params.thinking_token_budget is None
    earlier = {"role": "assistant", "content": "Hi", "reasoning": {"effort": "low"}}
    assert ["reasoning is not a string" in each for each in parsed(messages=[earlier, *HELLO]).warnings] == [True]
    raw = CompletionRequest.read({"prompt": "Hi", "enable_thinking": False}).parse(Policy(SamplingParams()))
    assert ["enable_thinking" in each for each in raw.warnings] == [True]
