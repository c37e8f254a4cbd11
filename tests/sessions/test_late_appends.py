"""A late append does not redo the work of the earlier ones, and still gives the prompt of a whole chat."""

import gc
import hashlib
import random
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import image, pack
from engine.support import picture
from omnizoo import InputError, SamplingParams
from omnizoo.engine import sequence
from omnizoo.prompt import expansion, memo
from omnizoo.prompt.inputs import ChatSettings
from omnizoo.prompt.messages import read_chat
from omnizoo.prompt.tokenizer import MARK, PromptTokenizer
from omnizoo.sessions import context
from sessions.test_sessions import PARAMS, user

WORDS = [
    "the",
    "we'll",
    "12345",
    " ",
    "   ",
    "\n",
    "\n\n",
    "\t",
    "e\u0301",
    "你好",
    "😀",
    ".",
    "<",
    "<|im_end|>",
    "<|end|>",
]
FORGETFUL = (
    "{{ messages | length }} turns{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% elif m is sameas messages[-1] %}"
    "{{ p.text }}{% else %}{{ p.text[:40] }}{% endif %}{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


def noise(chance, length):
    return "".join(chance.choice(WORDS) + chance.choice(("", " ")) for _ in range(length))


def small(seed):
    return {"type": "image", "image": picture(seed, 56, 84)}


@pytest.mark.parametrize("name", ["qwen2-vl", "phi3.5-vision", "minicpm-v-2.5", "minicpm-v-2.6"])
def test_text_gets_the_same_ids_in_cuts(name, monkeypatch):
    monkeypatch.setattr(memo, "_BLOCK", 48)
    with pack(name).llm(language_model_only=True) as llm:
        tokenizer = llm._front.builder.tokenizer
    chance, special = random.Random(0), sorted(tokenizer.hidden.values())
    for guard in (tokenizer.guard, str):
        text, earlier = "", memo.TextMemo(tokenizer, None)
        for _ in range(60):
            text += guard(noise(chance, 20)) + chance.choice(["", *chance.choices(special, k=2)])
            earlier = memo.TextMemo(tokenizer, earlier)
            assert earlier.encode(text) == tokenizer.encode(text)
        assert len(list(earlier._cuts(text, MARK in text))) > 10


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen2-vl", None),
        ("qwen2-vl", FORGETFUL),
        ("qwen2-vl", FORGETFUL.partition("turns")[2]),
        ("minicpm-v-2.5", None),
    ],
    ids=["plain", "rewrites-all", "rewrites-the-last-turn", "parts-as-one-string"],
)
def test_each_prompt_and_its_page_keys_are_those_made_afresh(name, template, monkeypatch):
    chance, messages, keys_of = random.Random(1), [], sequence.Sequence.page_keys

    def checked_keys(self, first, stop):
        prompt = SimpleNamespace(**vars(self.request.prompt) | {"page_keys": {}})
        fresh = sequence.Sequence(self.request, self.completion, None)
        fresh.request, fresh.token_ids = SimpleNamespace(prompt=prompt, variant=self.request.variant), self.token_ids
        keys = keys_of(self, first, stop)
        assert keys == keys_of(fresh, first, stop)
        return keys

    monkeypatch.setattr(sequence.Sequence, "page_keys", checked_keys)
    monkeypatch.setattr(memo, "_BLOCK", 64)
    with pack(name).llm(chat_template=template) as llm, llm.session() as session:
        for turn in range(4):
            parts = [noise(chance, 25), small(turn), noise(chance, 25)]
            chance.shuffle(parts)
            for count, part in enumerate(parts, 1):
                with pytest.raises(InputError, match="context is full"):
                    session.append(user(small(9), "9" * llm.memory_plan.max_model_len))
                session.append(user(part))
                got = session._conversation._account.content.context.prompt()
                whole = llm._front.builder.build(read_chat([*messages, user(*parts[:count])], ChatSettings(), None))
                assert (got.text, got.token_ids, got.next_position) == (
                    whole.text,
                    whole.token_ids,
                    whole.next_position,
                )
                assert [(s.start, s.stop) for s in got.spans] == [(s.start, s.stop) for s in whole.spans]
                np.testing.assert_array_equal(got.positions, whole.positions)
            output, (expected,) = session.generate(PARAMS), llm.chat([*messages, user(*parts)], PARAMS)
            assert output.outputs[0].token_ids == expected.outputs[0].token_ids
            output.prompt_token_ids.clear()
            messages += [user(*parts), {"role": "assistant", "content": output.outputs[0].text}]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen2-vl", "text"), ("qwen2-vl", "image"), ("qwen2-vl", "turn"), ("minicpm-o-2.6", "sound")],
)
def test_the_work_of_an_append_does_not_grow(name, kind, monkeypatch):
    work = Counter()

    def counted(function, what, amount=lambda *_: 1):
        def wrapper(*arguments):
            work[what] += amount(*arguments)
            return function(*arguments)

        return wrapper

    tokenise = counted(PromptTokenizer.encode_stretch, "characters", lambda _, text, marked: len(text))
    monkeypatch.setattr(PromptTokenizer, "encode_stretch", tokenise)
    monkeypatch.setattr(expansion, "_replacement", counted(expansion._replacement, "items"))
    monkeypatch.setattr(sequence, "hashlib", SimpleNamespace(sha256=counted(hashlib.sha256, "pages")))
    for module in ("omnizoo.prompt.builder", context.__name__):
        monkeypatch.setattr(f"{module}.assign_positions", counted(expansion.assign_positions, "prompts"))
    monkeypatch.setattr(memo, "_BLOCK", 64)
    parts = {"image": small(0), "sound": {"type": "audio", "audio": (np.zeros(16000, np.float32), 16000)}}
    with pack(name).llm() as llm, llm.session() as session:
        tens = []
        for _ in range(6):
            work.clear()
            for _ in range(10):
                session.append(user(parts.get(kind, "Here is one more line of it. ")))
                if kind == "turn":
                    session.generate(SamplingParams(max_tokens=2, temperature=0))
            tens.append(work.copy())
    early, late = tens[1], tens[-1]
    assert late["prompts"] == 10
    assert late["items"] == (10 if kind in parts else 0)
    assert late["characters"] <= 1.5 * early["characters"] and tens[0]["characters"]
    assert 0 < late["pages"] < 1.5 * early["pages"]


def test_the_kept_prompt_holds_no_media():
    with pack("qwen2-vl").llm() as llm, llm.session() as session:
        frame = image("frame0.png").copy()
        alive = weakref.ref(frame)
        session.append(user({"type": "image", "image": frame}))
        del frame
        llm.reset_mm_cache()
        gc.collect()
        assert alive() is None
