"""Pairing tools' results with their calls. Clients pair them by id, and a model sees only their order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice

from omnizoo.fields import shown
from omnizoo.prompt.inputs import MessageInput
from omnizoo.types import InputError


def in_call_order(messages: Sequence[MessageInput]) -> list[MessageInput]:
    ordered: list[MessageInput] = []
    callers: list[MessageInput] = []  # some clients give each call a message of its own
    for role, run in groupby(messages, lambda message: message.role):
        members = list(run)
        if role == "tool" and callers:
            ordered[-len(callers) :] = _named(_paired(callers, members, len(ordered)))
        else:
            ordered += members
        callers = members if role == "assistant" else []
    return ordered


def _paired(callers: list[MessageInput], results: list[MessageInput], first_number: int) -> list[MessageInput]:
    """Results without an id take the remaining calls in turn, and calls without a result move to the end."""
    calls = [call for caller in callers for call in caller.fields.get("tool_calls", ())]
    places = {name: place for place, call in enumerate(calls) if (name := _as_id(call.get("id")))}
    if len(calls) < 2 or len(places) < len(calls):  # without an id each, order is all there is
        return [*callers, *results]
    answers: dict[int, MessageInput] = {}
    unnamed = []
    for number, result in enumerate(results, first_number):
        if not (name := _as_id(result.fields.get("tool_call_id"))):
            unnamed.append(result)
        elif name not in places:
            raise InputError(
                f"Message {number}: its tool_call_id {name!r} is none of the calls before it. Use one of {[*places]}."
            )
        elif answers.setdefault(places[name], result) is not result:
            raise InputError(f"Message {number}: the call {name!r} already has a result. Join the two in one message.")
    free = (place for place in range(len(calls) + len(unnamed)) if place not in answers)
    answers |= dict(zip(free, unnamed, strict=False))
    answered_first = (calls[place] for place in sorted(range(len(calls)), key=lambda place: place not in answers))
    moved = [
        replace(caller, fields={**caller.fields, "tool_calls": list(islice(answered_first, len(own)))})
        if (own := caller.fields.get("tool_calls"))
        else caller
        for caller in callers
    ]
    return [*moved, *(answers[place] for place in sorted(answers))]


def _named(messages: list[MessageInput]) -> list[MessageInput]:
    """Callers and then their results, in order. Some templates find a result's tool by its id, or else its `name`."""
    calls = (call for message in messages if message.role != "tool" for call in message.fields.get("tool_calls", ()))
    return [
        replace(each, fields={"name": call["function"]["name"], "tool_call_id": call.get("id") or "", **each.fields})
        if each.role == "tool" and (call := next(calls, None))
        else each
        for each in messages
    ]


def _as_id(value: object) -> str:
    return value if isinstance(value, str) else shown(value) if isinstance(value, int) else ""
