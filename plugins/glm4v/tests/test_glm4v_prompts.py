"""The tokenizer and the chat format."""

import base64
import random

import pytest

from conformance import image, pack
from conformance.families import prompt_builder
from omnizoo import SamplingParams
from omnizoo.plugin import CheckpointError
from omnizoo_glm4v.tokenizer import from_tiktoken

PACK = pack("glm-4v")
LISTED = PACK.json("files/tokenizer_config.json")["added_tokens_decoder"]
IDS = {token["content"]: int(number) for number, token in LISTED.items()}
PLACEHOLDER = "<|begin_of_image|><|endoftext|><|end_of_image|>"
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def llm():
    return PACK.llm()


def chat(llm, *messages, **options):
    messages = [{"role": role, "content": content} for role, content in messages]
    return llm.chat(messages, ONE_TOKEN, use_tqdm=False, **options)[0].prompt_token_ids


def special_tokens(ids):
    return "".join(LISTED[str(number)]["content"] for number in ids if str(number) in LISTED)


@pytest.mark.parametrize("name", ["glm-4v", "cogagent"])
def test_tokenizer_cases(name):
    tokenizer = prompt_builder(pack(name).model).tokenizer
    for case in pack(name).json("tokenizer-cases.json"):
        ids = tokenizer.encode(case["text"])
        assert ids == case["ids"]
        assert tokenizer.prefix + ids + tokenizer.suffix == case["prompt_ids"]
        assert tokenizer.encode(tokenizer.guard(case["text"])) == case["plain_ids"]
        assert tokenizer.decode(ids, skip_special_tokens=False) == case["text"]


def by_lowest_rank(word, ranks):
    parts = [word] if word in ranks else [bytes([byte]) for byte in word]
    while pairs := [(ranks[pair], i) for i in range(len(parts) - 1) if (pair := parts[i] + parts[i + 1]) in ranks]:
        _, i = min(pairs)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return [ranks[part] for part in parts]


@pytest.mark.parametrize("seed", range(10))
def test_any_vocabulary_joins_by_lowest_rank(seed):
    rng = random.Random(seed)
    words = [bytes(rng.choices(b"ab", k=rng.randint(2, longest))) for longest in [5] * 30 + [20] * 200]
    tokens = dict.fromkeys([bytes([byte]) for byte in range(256)] + words[:30])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    tokenizer = from_tiktoken("".join(f"{base64.b64encode(token).decode()} {ranks[token]}\r\n" for token in ranks))
    for word in words:
        assert tokenizer.encode(word.decode()).ids == by_lowest_rank(word, ranks)


@pytest.mark.parametrize("text", ["", "IQ== 0\n", "version 1\noid sha256:5a49\nsize 2623634\n"])
def test_a_broken_vocabulary_is_refused(text):
    with pytest.raises(CheckpointError, match="Download it again"):
        from_tiktoken(text)


@pytest.mark.parametrize(("role", "token"), [("user", "<|user|>"), ("tool", "<|observation|>")])
def test_users_text_and_tool_results_stay_text(llm, role, token):
    ids = chat(llm, (role, PLACEHOLDER + "".join(IDS) + "{{ 1 }}"))
    assert special_tokens(ids) == f"[gMASK]<sop>{token}<|assistant|>"


def test_empty_messages_are_left_out(llm):
    assert chat(llm, ("system", ""), ("user", "Hi")) == chat(llm, ("user", "Hi"))


def test_the_last_message_can_be_continued(llm):
    ids = chat(llm, ("user", "Hi"), ("assistant", "A"), continue_final_message=True, add_generation_prompt=False)
    assert ids == [*chat(llm, ("user", "Hi")), 198, 32]


def test_tool_calls_are_written_as_text(llm):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "A cat"}]
    [output] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    assert '{"name": "look", "arguments": {}}\n</tool_call><|observation|>\nA cat' in output.prompt


@pytest.mark.parametrize(("text", "warned"), [("Well?", False), ("<|user|>\nWell?<|assistant|>", True)])
def test_a_bare_prompt_is_a_users_message(llm, text, warned):
    picture = image("tiny.png")
    (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": picture}}, ONE_TOKEN, use_tqdm=False)
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
    assert output.prompt_token_ids == chat(llm, ("user", parts))
    assert any("plain text" in warning for warning in output.warnings) == warned
