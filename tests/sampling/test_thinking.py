"""Thoughts, apart from the answer."""

import asyncio
import json
from functools import cache
from unittest import mock

import pytest

from conformance import pack, published
from omnizoo import AsyncLLM, InputError, RequestOutputKind, SamplingParams
from omnizoo.engine_args import EngineArgs
from omnizoo.plugin import ReasoningFormat
from omnizoo.startup.config import configure
from omnizoo.startup.prompting import prompt_builder
from sampling.scripted import HELLO, thinker, wanting

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
UNDECIDED = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
"""It leaves the opening to the model."""
ALWAYS = UNDECIDED + "{{ '<think>\n' }}"
LEVELS = "Effort: {{ reasoning_effort | default('xhigh') }}\n" + ALWAYS
ON = {"enable_thinking": True}
FORMS = {"json": {"enum": [{"a": 1}]}}, {"choice": ['{"a": 1}']}


@cache
def parsing():
    """Its tokenizer has no tokens for the tags."""
    return pack("qwen2-vl").llm(reasoning_parser="qwen3")


def ask(*script, messages=HELLO, llm=None, sampling=None, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 60, **(sampling or {})})
    with wanting(*script, vocabulary="qwen2-vl" if llm else "qwen3.5"):
        return (llm or thinker()).chat(messages, params, **options)[0]


def parts(output):
    return output.outputs[0].reasoning, output.outputs[0].text


def token(text):
    [number] = thinker().get_tokenizer().encode(text)
    return number


@pytest.mark.parametrize(
    ("options", "script", "wanted"),
    [
        (ON, ["Łódź 😀\n\nso\n</think>\n\n Yes </think>"], ("Łódź 😀\n\nso", " Yes </think>")),
        (ON, ["a</think>", " \n", "\n  ", "  if b:\n"], ("a", "    if b:\n")),
        (ON, ["a</think>\tb"], ("a", "\tb")),
        (ON, ["a</think> b"], ("a", "b")),
        (ON, ["a </", "think> b</think>c"], ("a </think> b", "c")),
        (ON, ["\n</think>\n\nYes"], (None, "Yes")),
        ({}, ["<think>a</think>b"], (None, "<think>a</think>b")),
        ({"chat_template": UNDECIDED}, ["\n<think>\na<think>\n</think>\n\nb"], ("a<think>", "b")),
        ({"chat_template": UNDECIDED}, ["\nb <think>a</think>"], (None, "\nb <think>a</think>")),
        ({"chat_template": UNDECIDED}, ["<", "think>a</think>"], (None, "<think>a</think>")),
        ({"chat_template": UNDECIDED}, ["\n"], (None, "\n")),
    ],
)
def test_the_prompt_decides_where_an_answer_begins(options, script, wanted):
    output = ask(*script, **options)
    assert (parts(output), output.outputs[0].finish_reason, output.warnings) == (wanted, "stop", [])


@pytest.mark.parametrize(
    ("name", "by_default"), [("qwen3.5", False), ("qwen3.5-moe", True), ("minicpm-v-4.6", False), ("glm-ocr", None)]
)
def test_the_published_templates(name, by_default):
    template = (published(name) / "chat_template.jinja").read_text()
    for options, thinks in [({}, by_default), (ON, True), ({"reasoning_effort": "none"}, False)]:
        script = "\n<think>a</think>b" if by_default is None else "a</think>b"
        output = ask(script, chat_template=template, **options)
        assert (parts(output), output.warnings) == ((None, script) if thinks is False else ("a", "b"), [])


def test_raw_prompts_and_families_without_a_format_keep_their_text_whole(llm):
    with wanting("a</think>b"):
        [output] = thinker().generate("<think>\n", SamplingParams(temperature=0, thinking_token_budget=0))
    assert parts(output) == (None, "a</think>b") and "thinking_token_budget has no effect" in output.warnings[0]
    assert parts(ask("<think>a</think>b", llm=llm)) == (None, "<think>a</think>b")


def test_a_parser_finds_tags_of_several_tokens():
    assert parts(ask("<think>a </thin b</think>\nc", llm=parsing())) == ("a </thin b", "c")
    assert parts(ask("<thin air", llm=parsing())) == (None, "<thin air")
    assert parts(ask("<thin", llm=parsing(), sampling={"max_tokens": 2})).count(None) == 1
    sampling = {"thinking_token_budget": 2, "structured_outputs": FORMS[0]}
    output = ask("<think>", *"xyz", llm=parsing(), sampling=sampling)
    assert (output.outputs[0].reasoning, json.loads(output.outputs[0].text)) == ("xy", {"a": 1})
    with pytest.raises(InputError, match="reasoning_parser 'granite'"):
        pack("qwen2-vl").llm(reasoning_parser="granite")


@pytest.mark.parametrize(("model", "name"), [("gemma4-e", "gemma4"), ("glm-4.1v", "glm45")])
def test_a_plugin_names_its_own_format(model, name):
    def format_of(**options):
        return prompt_builder(configure(EngineArgs(model=pack(model).model, **options))).reasoning_format

    assert format_of(reasoning_parser=name) == format_of()
    assert format_of(reasoning_parser="mistral").closing == "[/THINK]"
    with pytest.raises(InputError, match=name):
        format_of(reasoning_parser=f"{name}x")


def test_tags_may_mix_special_tokens_and_words():
    form = ReasoningFormat(opening="<|box_start|>thought\n", closing="<|box_end|>")
    changed = mock.patch.object(type(thinker()._front.config.family.prompt_format), "reasoning_format", form)
    with changed, pack("qwen3.5").llm(max_model_len=256, chat_template=UNDECIDED) as llm:
        for sampling in ({}, {"structured_outputs": FORMS[1]}):
            with wanting('<|box_start|>thought\nHm\n<|box_end|>{"a": 1}'):
                assert parts(llm.chat(HELLO, SamplingParams(temperature=0, **sampling))[0]) == ("Hm", '{"a": 1}')


def test_a_default_that_would_fail_every_chat_is_refused_at_the_start():
    with pytest.raises(InputError, match=r"default_chat_template_kwargs: .*reasoning_effort"):
        pack("qwen2-vl").llm(default_chat_template_kwargs={"reasoning_effort": "low"})


def test_tags_that_a_user_typed_stay_text():
    bare = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for typed in ("<think>", ["<thi", "nk>"], "</think>"):
        messages = [{"role": "user", "content": typed}]
        assert token("<think>") not in ask(messages=messages, chat_template=UNDECIDED).prompt_token_ids
        assert parts(ask("a</think>b", messages=messages, chat_template=bare)) == (None, "a</think>b")
        assert parts(ask("<think>a</think>b", messages=messages, chat_template=bare)) == ("a", "b")
    unclosed = [*HELLO, {"role": "assistant", "content": "<think>"}, *HELLO]
    assert parts(ask("b", messages=unclosed, chat_template=UNDECIDED)) == (None, "b")


@pytest.mark.parametrize("options", [ON, {"chat_template": UNDECIDED}])
def test_a_last_message_is_continued_inside_its_thoughts_or_after_them(options):
    def continued(content, *script, **sampling):
        messages = [*HELLO, {"role": "assistant", "content": content}]
        switches = {"continue_final_message": True, "add_generation_prompt": False}
        return parts(ask(*script, messages=messages, sampling=sampling, **switches, **options))

    assert continued("<think>\nHm", "a</think>b") == ("a", "b")
    assert continued("Well", "<think>a</think>b") == (None, "<think>a</think>b")
    assert continued('<think>{"a":', "x</think>", structured_outputs=FORMS[1]) == ("x", '{"a": 1}')
    assert continued('<think>{</think>\n\n{"a":', structured_outputs=FORMS[1]) == (None, " 1}")


def test_thoughts_that_are_continued_open_once():
    messages = [*HELLO, {"role": "assistant", "content": "<think>\nHm"}]
    for template in None, TURNS.replace("{{ m.content }}", "{{ '<think>\n' if loop.last }}{{ m.content }}"):
        output = ask(
            messages=messages, chat_template=template, continue_final_message=True, add_generation_prompt=False
        )
        assert output.prompt.endswith("<|im_start|>assistant\n<think>\nHm")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_thoughts_reach_the_template(key):
    call = {"role": "assistant", key: "Hm </think>", "tool_calls": [{"name": "f"}]}
    output = ask(messages=[*HELLO, call, {"role": "tool", "content": "Done"}], **ON)
    assert "<think>\nHm </think>\n</think>" in output.prompt
    assert output.prompt_token_ids.count(token("</think>")) == 1


@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_closes_the_thoughts_whatever_else_is_asked(budget):
    against = {"logit_bias": {token("</think>"): -100}, "bad_words": ["</think>"], "allowed_token_ids": [token("x")]}
    params = SamplingParams(thinking_token_budget=budget, max_tokens=budget + 3, n=2, **against)
    free = SamplingParams(max_tokens=5, seed=1)
    output, mate = thinker().chat([HELLO, HELLO], [params, free], **ON)
    for answer in output.outputs:
        assert (answer.reasoning or "", answer.text, answer.num_reasoning_tokens) == ("x" * budget, "xx", budget)
        assert answer.token_ids[budget] == token("</think>")
    assert ["thinking_token_budget" in warning for warning in output.warnings] == [True] * bool(budget)
    assert mate.outputs == thinker().chat(HELLO, free, **ON)[0].outputs


@pytest.mark.parametrize("form", FORMS)
def test_a_form_applies_after_the_thinking(form):
    for options, opening in [(ON, ""), ({"chat_template": UNDECIDED}, "\n<think>")]:
        output = ask(opening + 'No JSON</think>\n\n{"a": 1}', sampling={"structured_outputs": form}, **options)
        assert parts(output) == ("No JSON", '{"a": 1}')
        assert thinker().get_tokenizer().decode(output.outputs[0].token_ids).count("</think>\n") == 1
    assert parts(ask('{"a": 1}', sampling={"structured_outputs": form}, chat_template=UNDECIDED)) == (None, '{"a": 1}')
    unwilling = ask("Hm", sampling={"structured_outputs": form, "thinking_token_budget": 6}, **ON)
    assert json.loads(unwilling.outputs[0].text) == {"a": 1}


def test_stop_strings_apply_after_the_thinking():
    output = ask("a END\nb</think>\n\nc END d", sampling={"stop": ["END", "\n"]}, **ON)
    assert (parts(output), output.outputs[0].stop_reason) == (("a END\nb", "c "), "END")


def test_an_answer_that_ends_inside_its_thoughts_says_so():
    for sampling, reason, thoughts in [({}, "stop", "xyz"), ({"max_tokens": 2}, "length", "xy")]:
        output = ask(*"xyz", sampling=sampling, **ON)
        assert (parts(output), output.outputs[0].finish_reason) == ((thoughts, ""), reason)
        assert ["inside its thoughts" in warning for warning in output.warnings] == [True]


@pytest.mark.parametrize(("budget", "place"), [(3, "at the end of"), (4, "inside"), (9, "inside")])
def test_a_budget_that_leaves_no_room_for_the_answer_is_named(budget, place):
    [warning] = ask(*"abcdefgh", sampling={"thinking_token_budget": budget, "max_tokens": 4}, **ON).warnings
    assert f"cut off {place} its thoughts" in warning and f"lower thinking_token_budget from {budget}" in warning


def test_a_switch_is_honoured_or_named(llm):
    assert "Effort: low" in ask(chat_template=LEVELS, reasoning_effort="low").prompt
    output = ask("a</think>b", reasoning_effort="high")
    assert parts(output) == ("a", "b") and "reasoning_effort='high'" in output.warnings[0]
    assert "beside enable_thinking" in ask(reasoning_effort="high", enable_thinking=False).warnings[0]
    assert parts(ask("b", chat_template=ALWAYS, enable_thinking=False)) == (None, "b")
    assert "enable_thinking" in ask(chat_template=UNDECIDED, **ON).warnings[0]
    assert ask(llm=llm, reasoning_effort="none").warnings == []
    for switch in ON, {"chat_template_kwargs": {"enable_thinking": False}}:
        assert ["enable_thinking has no effect" in each for each in ask(llm=llm, **switch).warnings] == [True]
    for options, cause in [
        ({"llm": llm, "reasoning_effort": "low"}, "reasoning_effort"),
        ({"reasoning_effort": "hihg"}, "Did you mean 'high'"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        ({"chat_template_kwargs": {"enable_thinking": False}, **ON}, "Give it once"),
    ]:
        with pytest.raises(InputError, match=cause):
            ask(**options)


def test_streams_add_up_and_a_request_overrides_the_default():
    script, kinds = "Łódź 😀 \n so\n</think>\n\nYes é", RequestOutputKind
    engine = AsyncLLM(pack("qwen3.5").model, max_model_len=256, default_chat_template_kwargs=ON)

    async def stream(kind, **options):
        outputs = engine.chat(HELLO, SamplingParams(temperature=0, output_kind=kind), **options)
        return [output.outputs[0] async for output in outputs]

    with wanting(script):
        deltas, growing = asyncio.run(stream(kinds.DELTA)), asyncio.run(stream(kinds.CUMULATIVE))
        [plain] = asyncio.run(stream(kinds.FINAL_ONLY, reasoning_effort="none"))
    engine.shutdown()
    whole = growing[-1]
    assert (whole.reasoning, whole.text, plain.text) == ("Łódź 😀 \n so", "Yes é", script)
    assert all(whole.reasoning.startswith(output.reasoning or "") for output in growing)
    assert "".join(delta.reasoning or "" for delta in deltas) == whole.reasoning
    assert "".join(delta.text for delta in deltas) == whole.text
    assert sum(delta.num_reasoning_tokens for delta in deltas) == whole.token_ids.index(token("</think>"))


def test_a_session_thinks_and_goes_on_from_the_answer():
    with thinker().session(chat_template_kwargs=ON) as session, wanting("Hm</think>Yes"):
        session.append(HELLO[0])
        assert parts(session.generate(SamplingParams(temperature=0))) == ("Hm", "Yes")
        session.append(HELLO[0])
        prompt = session.generate(SamplingParams(max_tokens=1)).prompt
    assert prompt == ask(messages=[*HELLO, {"role": "assistant", "content": "Yes"}, *HELLO], **ON).prompt
