"""Pairing tools' results with their calls. Clients pair them by id, and a model sees only their order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from omnizoo.prompt.inputs import MessageInput
from omnizoo.types import InputError


def in_call_order(messages: Sequence[MessageInput]) -> list[MessageInput]:
    ordered: list[MessageInput] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result and ordered and len(ordered[-1].fields.get("tool_calls", ())) > 1:
            ordered[-1:] = _paired(ordered[-1], list(run), len(ordered))
        else:
            ordered += run
    return ordered


def _paired(caller: MessageInput, results: list[MessageInput], first_number: int) -> list[MessageInput]:
    """Results without an id take the remaining calls in turn, and calls without a result move to the end."""
    calls = caller.fields["tool_calls"]
    places = {call["id"]: place for place, call in enumerate(calls) if isinstance(call.get("id"), str) and call["id"]}
    if len(places) < len(calls):  # without an id each, order is all there is
        return [caller, *results]
    answers: dict[int, MessageInput] = {}
    unnamed = []
    for number, result in enumerate(results, first_number):
        if (name := result.fields.get("tool_call_id")) is None:
            unnamed.append(result)
        elif not isinstance(name, str) or name not in places:
            raise InputError(
                f"Message {number}: its tool_call_id {name!r} is none of the calls before it. Use one of {[*places]}."
            )
        elif answers.setdefault(places[name], result) is not result:
            raise InputError(f"Message {number}: the call {name!r} already has a result. Join the two in one message.")
    free = (place for place in range(len(calls) + len(unnamed)) if place not in answers)
    answers |= dict(zip(free, unnamed, strict=False))
    answered_first = [calls[place] for place in sorted(range(len(calls)), key=lambda place: place not in answers)]
    caller = replace(caller, fields={**caller.fields, "tool_calls": answered_first})
    return [caller, *(answers[place] for place in sorted(answers))]
