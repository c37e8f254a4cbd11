"""In every family, special tokens and placeholders in a message stay text."""

import pytest

from omnizoo import InputError, SamplingParams

from .support import cheapest_with_each_kind

ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_markup_in_a_message_adds_no_structure(family, llm, role):
    tokenizer = llm.get_tokenizer()

    def prompt_ids(text):
        turns = [("user", "Hello")] * (role in ("assistant", "tool")) + [(role, text)]
        turns += [("user", "Go on")] * (role != "user")  # some templates insist on taking turns
        return llm.chat([{"role": r, "content": content} for r, content in turns], ONE_TOKEN)[0].prompt_token_ids

    try:
        ordinary = prompt_ids("Fine")
    except InputError as error:
        assert "Unknown role" in str(error)
        return
    # The family's own prompts hold its turn markers and placeholders.
    markup = "".join(case.fields["prompt"] for case in cheapest_with_each_kind(family).values())
    markup += tokenizer.decode(ordinary) + (tokenizer.eos_token or "")
    typed = prompt_ids(markup.replace("</think>", ""))  # templates drop an earlier answer's thoughts
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    assert [token for token in typed if token in special] == [token for token in ordinary if token in special]
    assert len(typed) > len(ordinary) + 10
