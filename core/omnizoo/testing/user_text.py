"""Whether what users type in a chat stays text."""

from typing import Any

from omnizoo.prompt.builder import Prompt
from omnizoo.prompt.messages import read_chat
from omnizoo.testing.subject import Subject, chat_part
from omnizoo.testing.violation import Skip, Violation, blame, member_of
from omnizoo.types import InputError

_PLAIN = "Fine"
# Each changes, or raises, if it is read as a Jinja template, a format string or a pattern's replacement.
_TEMPLATES = ("{{ 6 * 7 }}", "{% if %}", "{0} {name} {{", "%s %(name)s", r"\1 \g<0> \n")


def check_user_text(subject: Subject) -> None:
    if not subject.chats:
        raise Skip("the checkpoint has no chat template")
    prompt_format, tokenizer = subject.family.prompt_format, subject.builder.tokenizer
    member = member_of(prompt_format, "render")
    added = tokenizer.backend.get_added_tokens_decoder()
    special = {n: t.content for n, t in added.items() if (t.special or n in tokenizer.stop_ids) and len(t.content) > 1}
    placeholders = [modality.placeholder.replace("{n}", "1") for modality in subject.family.modalities]
    media = [chat_part(next(iter(subject.small_samples(modality)))) for modality in subject.modalities]
    settings: list[tuple[str, list[dict[str, Any]]]] = [(role, []) for role in prompt_format.roles]
    settings += [("user", [part]) for part in media]
    for role, parts in settings:
        where = f"a {role} message" + "".join(f" with {part['type']}" for part in parts)
        with blame(member, where):
            try:
                plain = _build(subject, role, parts, _PLAIN)
            except InputError:  # a family may refuse a role, or a chat without media
                continue
        structure = [token for token in plain.token_ids if token in special]
        # What ends a turn is never for users to type, whatever typed_tokens says.
        typeable = {n for n, text in special.items() if text in prompt_format.typed_tokens} - tokenizer.stop_ids
        markup = [text for number, text in special.items() if number not in typeable]
        own = [special[token] for token in dict.fromkeys(structure) if token not in typeable]
        for text in dict.fromkeys([*placeholders, *own, *_TEMPLATES, " ".join(markup[:300])]):
            given = f"{where} that holds {text[:80]!r}"
            with blame(member, given):
                prompt = _build(subject, role, parts, f"{_PLAIN} {text} {_PLAIN}")
            if [token for token in prompt.token_ids if token in special] != structure:
                culprit = member_of(prompt_format, "typed_tokens") if text in prompt_format.typed_tokens else member
                raise Violation(culprit, given, "the text became special tokens. Pass it on as it is given.")
            if text in _TEMPLATES and _PLAIN in (plain.text or "") and text not in (prompt.text or ""):
                raise Violation(member, given, f"the text was interpreted. The prompt is {prompt.text!r}.")


def _build(subject: Subject, role: str, parts: list[dict[str, Any]], text: str) -> Prompt:
    turns: list[tuple[str, Any]] = [(role, [*parts, {"type": "text", "text": text}])]
    if role != "user":
        turns = [("user", "Hello")] * (role != "system") + [*turns, ("user", "Go on")]
    return subject.builder.build(read_chat([{"role": role, "content": content} for role, content in turns]))
