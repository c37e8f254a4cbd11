"""An answer that has tags of its own after the thoughts, as GLM-4.1V writes it."""

from functools import cache

import pytest

from conformance import PUBLISHED, pack
from omnizoo import SamplingParams
from sampling.scripted import HELLO, wanting

TEMPLATE = PUBLISHED / "glm-4.1v/published/chat_template.jinja"


@cache
def glm():
    """With the published template where that is at hand."""
    return pack("glm-4.1v").llm(max_model_len=256, chat_template=TEMPLATE if TEMPLATE.exists() else None)


def parts(script, messages=HELLO, form=None, **options):
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=form)
    with wanting(script, vocabulary="glm-4.1v", end="</answer>"):
        [output] = glm().chat(messages, params, **options)
    assert (output.outputs[0].finish_reason, output.warnings) == ("stop", [])
    return output.outputs[0].reasoning, output.outputs[0].text


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("<think>a<answer></think>\n<answer>  b<answer>", ("a<answer>", "  b<answer>")),
        ("<think>a</think>b<answer>", ("a", "b<answer>")),
        ("\n<answer><think>b", (None, "<think>b")),
    ],
)
def test_only_the_tag_that_opens_the_answer_is_left_out(script, wanted):
    assert parts(script) == wanted


def test_a_form_begins_after_the_tag():
    form = {"choice": ["yes", "no"]}
    for choice in form["choice"]:
        assert parts(f"<think>a</think>\n<answer>{choice}", form=form) == ("a", choice)


def test_thinking_can_be_turned_off_although_the_template_has_no_switch():
    assert parts("<think><answer>no", enable_thinking=False) == (None, "no")


@pytest.mark.parametrize(("begun", "script", "text"), [("", "<answer>yes", "yes"), ("<answer>ye", "s", "s")])
def test_a_last_message_is_continued_before_the_tag_or_after_it(begun, script, text):
    messages = [*HELLO, {"role": "assistant", "content": f"<think>a</think>{begun}"}]
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    assert parts(script, messages, {"choice": ["yes", "no"]}, **switches) == (None, text)


def test_a_raw_prompt_keeps_the_tags():
    with wanting("<think>a</think><answer>b", vocabulary="glm-4.1v", end="</answer>"):
        [output] = glm().generate("Hello", SamplingParams(temperature=0))
    assert output.outputs[0].text == "<think>a</think><answer>b"
