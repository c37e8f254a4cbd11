import random
from types import SimpleNamespace

import pytest

from conformance import pack
from conformance.families import prompt_builder
from omnizoo.sampling.detokenizer import Detokenizer


@pytest.mark.parametrize("name", ["qwen2-vl", "gemma3"])
def test_the_text_is_the_same_however_the_tokens_are_grouped(name):
    """So that a streamed answer equals a whole one, even with broken characters."""
    tokenizer, draw = prompt_builder(pack(name).folder / "files").tokenizer, random.Random(0)
    sentence = tokenizer.encode(" the  caf\u00e9 \u732b\U0001f600 a\n b") * 3
    for trial in range(300):
        noise = draw.choice([0, 0.05, 1])
        tokens = [draw.randrange(700) if draw.random() < noise else token for token in sentence]
        start, middle = sorted(draw.sample(range(len(tokens)), 2))
        prompt = SimpleNamespace(token_ids=tokens[:start], answer_lead=draw.choice(["", " "]))
        single, grouped = (Detokenizer(tokenizer, prompt, trial % 2 == 0) for _ in range(2))
        for group in tokens[start:middle], tokens[middle:], tokens:
            assert grouped.extend(group) == "".join(map(single.add, group))
        assert grouped.rest() == single.rest()
