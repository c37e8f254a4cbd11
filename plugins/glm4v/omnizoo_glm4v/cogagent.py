"""Write CogAgent's queries and read its answers. Each step of a task is a new request with a fresh screenshot."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from omnizoo.plugin import InputError
from omnizoo_glm4v.operations import Box, Operation, parse_operation

__all__ = ["FORMATS", "PLATFORMS", "Answer", "Box", "Operation", "build_query", "parse_answer"]

PLATFORMS = ("WIN", "Mac", "Mobile")
FORMATS = (
    "Action-Operation-Sensitive",
    "Status-Plan-Action-Operation",
    "Status-Action-Operation-Sensitive",
    "Status-Action-Operation",
    "Action-Operation",
    "Status-Plan-Action-Operation-Sensitive",
)

_FIELD = re.compile(r"^[ \t]*(Status|Plan|Action|Grounded Operation):(.*)", re.MULTILINE)
_MARK = re.compile(r"<<(敏感操作|一般操作|END)>>[ \t\r]*$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """None stands for what the model left out."""

    status: str | None
    plan: str | None
    action: str | None
    operation: Operation | None
    sensitive: bool | None
    """Whether the model thinks that a person should confirm the operation."""
    done: bool
    """The operation is `END()`, or is marked as the task's last."""


def build_query(
    task: str,
    history: Iterable[Answer | tuple[str, str]] = (),
    *,
    platform: str,
    answer_format: str = FORMATS[0],
    carry_on: bool = False,
) -> str:
    """The text to send with a screenshot. An earlier step is an `Answer`, or its operation and action as written."""
    for name, value, choices in (("platform", platform, PLATFORMS), ("answer_format", answer_format, FORMATS)):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    steps = "".join(f"\n{index}. {_history_line(step)}" for index, step in enumerate(history))
    task += "[Continue]\n" if carry_on else ""
    return f"Task: {task}\nHistory steps: {steps}\n(Platform: {platform})\n(Answer in {answer_format} format.)"


def parse_answer(text: str, size: tuple[int, int]) -> Answer:
    """`size` is the screenshot's width and height. Raises `InputError` for an operation that cannot be read."""
    marks = _MARK.findall(text)
    fields = {name: value.strip() for name, value in _FIELD.findall(_MARK.sub("", text))}
    source = fields.get("Grounded Operation")
    operation = parse_operation(source, size) if source else None
    return Answer(
        status=fields.get("Status"),
        plan=fields.get("Plan"),
        action=fields.get("Action"),
        operation=operation,
        sensitive="敏感操作" in marks if set(marks) - {"END"} else None,
        done="END" in marks or (operation is not None and operation.name == "END"),
    )


def _history_line(step: Answer | tuple[str, str]) -> str:
    match step:
        case Answer(operation=Operation(source=operation), action=action):
            return f"{operation}\t{action or ''}"
        case (str(operation), str(action)):
            return f"{operation}\t{action}"
    raise InputError(f"A step of the history must be an Answer with an operation, or two strings, not {step!r}.")
