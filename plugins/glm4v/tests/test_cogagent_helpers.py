"""CogAgent's queries and answers."""

import pytest

from conformance import pack
from omnizoo import InputError
from omnizoo_glm4v.cogagent import Box, build_query, parse_answer

CASES = pack("cogagent").cases
SIZE = (2000, 1000)


def operation(text):
    return parse_answer(f"Grounded Operation: {text}", SIZE).operation


def test_queries_are_the_authors():
    assert build_query("Mark emails as read", platform="Mac") == CASES["bare-agent-query"].fields["prompt"]
    click = "CLICK(box=[[352,102,786,139]], element_info='Search')"
    history = [
        parse_answer(f"\nAction: Click the search box.\nGrounded Operation: {click}\n<<一般操作>>", SIZE),
        ("TYPE(box=[[352,102,786,139]], text='weather', element_info='Search')", "Type 'weather' into the box."),
    ]
    query = build_query("Search for the weather", history, platform="WIN", answer_format="Status-Plan-Action-Operation")
    assert query + "\n" == CASES["bare-agent-query-history"].fields["prompt"]
    assert build_query("Go", platform="WIN", carry_on=True).startswith("Task: Go[Continue]\n\nHistory steps: \n(")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"platform": "Linux"}, "WIN, Mac, Mobile"),
        ({"answer_format": "JSON"}, "Action-Operation"),
        ({"history": [parse_answer("Hello", SIZE)]}, "with an operation"),
        ({"history": ("END()", "Stop.")}, "two strings"),
    ],
)
def test_bad_queries_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        build_query("Go", **{"platform": "WIN"} | options)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_whole_answer(newline):
    lines = ["", "Sure.", "Status: A list at [[0, 2, 998, 905]].", "Plan:1. Delete.", "Action: Click it."]
    lines += ["Grounded Operation:CLICK(element_type='Button', box=[[086,010,500,250]])", "<<敏感操作>>", ""]
    answer = parse_answer(newline.join(lines), SIZE)
    assert (answer.status, answer.plan, answer.action) == ("A list at [[0, 2, 998, 905]].", "1. Delete.", "Click it.")
    assert (answer.operation.name, answer.sensitive, answer.done) == ("CLICK", True, False)
    assert answer.operation.box == Box(left=172, top=10, right=1000, bottom=250)
    assert answer.operation.box.center == (586, 130)


@pytest.mark.parametrize(
    ("text", "sensitive", "done"),
    [
        ("I cannot tell.", None, False),
        ("Grounded Operation: END()\n<<一般操作>>", False, True),
        ("Grounded Operation: KEY_PRESS(key='F11') <<END>>", None, True),
        ("Grounded Operation: LLM(output='x', prompt='<<敏感操作>>')", None, False),
    ],
)
def test_marks(text, sensitive, done):
    answer = parse_answer(text, SIZE)
    assert (answer.sensitive, answer.done) == (sensitive, done)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("a, b=[1], (c)", "a, b=[1], (c)"),
        (r"one\ntwo \\n it\'s", "one\ntwo \\n it's"),
        ("it's print('hi'), 'ok'", "it's print('hi'), 'ok'"),
        (r"C:\Users 天气", r"C:\Users 天气"),
        ("", ""),
    ],
)
def test_strings(written, meant):
    for arguments in (f"text='{written}', box=[1,2,3,4]", f"box=[1,2,3,4], text='{written}'"):
        assert operation(f"TYPE({arguments})").arguments == {"text": meant, "box": (2, 2, 6, 4)}


def test_other_values():
    assert operation("SCROLL_UP(box=[[0, 0, 9, 9]], step_count=05)").arguments["step_count"] == 5
    assert operation("MINE(a=True, b=False)").arguments == {"a": True, "b": False}
    steps = operation("GESTURE(actions=[KEY_DOWN(key='Lcontrol'), KEY_PRESS(key=')')])").arguments["actions"]
    assert [(step.name, step.arguments["key"]) for step in steps] == [("KEY_DOWN", "Lcontrol"), ("KEY_PRESS", ")")]


@pytest.mark.parametrize(
    "text",
    [
        "CLICK()",
        "CLICK(box='here')",
        "CLICK(box=[[1,2,3]])",
        "CLICK(box=[[1,2,3,1001]])",
        "KEY_PRESS(key='a', key='b')",
        "KEY_PRESS(key=str(1))",
        "END(); print(1)",
        "GESTURE(actions=[" * 2000,
    ],
    ids=lambda text: text[:30],
)
def test_malformed_operations_are_refused(text):
    with pytest.raises(InputError, match="cannot be read"):
        operation(text)


def test_an_operation_cut_short_anywhere_is_refused():
    whole = "GESTURE(actions=[KEY_DOWN(key='Shift'), CLICK(box=[[001,2,3,4]])], repeat=12)"
    assert operation(whole).source == whole
    for length in range(1, len(whole)):
        with pytest.raises(InputError, match="max_tokens"):
            operation(whole[:length])
