"""Whether a chat's answer may think: the switches that reach the template, and what the rendered prompt leaves open."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from omnizoo.fields import checked, refuse_unknown
from omnizoo.plugin import ReasoningFormat, Request
from omnizoo.prompt.tokenizer import MARK, map_strings, without_marks, without_tags
from omnizoo.types import InputError

SWITCH, EFFORT = "enable_thinking", "reasoning_effort"
Opening = Literal["written", "possible", "past"]
"""The prompt has opened the thoughts, or leaves that to the model, or has gone on to the answer."""

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Thinking(NamedTuple):
    """How an answer begins, where its thoughts are to be told apart."""

    opening: Opening
    is_unwanted: bool = False
    """Thinking was turned off, and the template has no switch. So any thoughts are closed at once."""


class Switches(NamedTuple):
    variables: dict[str, Any]
    """For the template."""
    unheeded: bool | None = None
    """Whether to think, if that was said and the template cannot be told."""
    warnings: tuple[str, ...] = ()


def with_switches(variables: Mapping[str, Any], enable_thinking: Any, reasoning_effort: Any) -> dict[str, Any]:
    """Template variables with the two that also have arguments of their own. For those, None counts as absent."""
    joined = dict(variables)
    for name, value, kind in (SWITCH, enable_thinking, bool), (EFFORT, reasoning_effort, str):
        given = {checked(name, each, kind) for each in (value, joined.pop(name, None)) if each is not None}
        if len(given) > 1:
            raise InputError(f"{name} is also among the chat template's kwargs, with another value. Give it once.")
        if given:
            joined[name] = given.pop()
    return joined


def over_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A request that says whether to think, by either switch, sets aside a default that says otherwise."""
    wanted = _wanted(given)
    kept = {
        name: value for name, value in defaults.items() if wanted is None or _wanted({name: value}) in (None, wanted)
    }
    return {**kept, **given}


def fit_switches(variables: Mapping[str, Any], read: Collection[str], has_format: bool) -> Switches:
    """For a template that reads the variables `read`. It refuses the others by itself."""
    fitted, wanted, effort = dict(variables), _wanted(variables), variables.get(EFFORT)
    if wanted is None:
        return Switches(fitted)
    warnings: tuple[str, ...] = ()
    if effort is not None and wanted == (effort == "none"):
        warnings = (f"{EFFORT}={effort!r} has no effect beside {SWITCH}={wanted}.",)
        del fitted[EFFORT]
    elif effort is not None and EFFORT not in read:
        refuse_unknown(EFFORT, [fitted.pop(EFFORT)], _EFFORTS)
        if wanted and not (has_format or SWITCH in read):
            raise InputError(f"{EFFORT}={effort!r} is not supported: this model does not think. Leave it out.")
        if wanted:
            warnings = (
                f"{EFFORT}={effort!r} only asks for thinking, since this model has no levels of it. "
                "thinking_token_budget bounds the thoughts.",
            )
    if SWITCH in read:
        return Switches({**fitted, SWITCH: wanted}, None, warnings)
    if fitted.pop(SWITCH, None) is not None and not has_format:
        warnings += (f"{SWITCH} has no effect: this model has no switch for thinking, and no format for thoughts.",)
    return Switches(fitted, None if EFFORT in fitted else wanted, warnings)


def tags_as_text(request: Request, form: ReasoningFormat) -> Request:
    """Only the content of the assistant's own messages keeps them, since templates look for earlier thoughts there."""
    tags = [tag.strip() for tag in (form.opening, form.closing, form.answer_opening) if tag]
    as_text = partial(map_strings, partial(without_tags, tags))
    messages = tuple(
        replace(m, parts=m.parts if m.role == "assistant" else tuple(as_text(m.parts)), fields=as_text(dict(m.fields)))
        for m in request.messages
    )
    return replace(request, messages=messages, template_variables=as_text(dict(request.template_variables)))


def with_own_tags(form: ReasoningFormat, rendered: str, prefill: str) -> str:
    """`rendered` ends in `prefill`, which has been guarded. If that opens thoughts, only its own tags stand round them.

    A template writes an empty pair before a message in which it finds no closed thoughts, and the guard has marked tags
    that are special tokens.
    """
    opening, closing = (f"{MARK}?".join(map(re.escape, tag.strip())) for tag in (form.opening, form.closing))
    if not re.match(opening, own := prefill.strip()) or not rendered.rstrip().endswith(own):
        return rendered
    start = rendered.rindex(own)
    before, own = re.sub(rf"{opening}\s*(?:{closing}\s*)?\Z", "", rendered[:start]), rendered[start:]
    for tag in opening, closing:
        own = re.sub(tag, lambda found: without_marks(found[0]), own, count=1)
    return before + own


def find_opening(form: ReasoningFormat, rendered: str, prefill: str) -> Opening:
    """`rendered` ends in `prefill`. Only its end counts, so no earlier message has a say."""
    opening, closing, prefill = (
        form.opening.strip(),
        form.closing.strip(),
        with_own_tags(form, prefill, prefill).strip(),
    )
    before = rendered.rstrip().removesuffix(prefill).rstrip()
    if form.answer_opening and rendered.rstrip().endswith(closing):
        return "possible"  # that tag is still to come
    if closing in prefill:
        return "past"
    if before.endswith(opening) or prefill.startswith(opening):
        return "written"
    return "past" if prefill or before.endswith(closing) else "possible"


def _wanted(variables: Mapping[str, Any]) -> bool | None:
    if SWITCH in variables:
        return bool(variables[SWITCH])
    return variables[EFFORT] != "none" if EFFORT in variables else None
