"""Streaming input in the authors' format, with the audio tower's state carried from append to append."""

import numpy as np
import pytest

from conformance import Case, media, pack
from omnizoo import InputError, SamplingParams

OMNI = pack("minicpm-o-2.6")
SESSIONS = {session["name"]: session["steps"] for session in OMNI.json("streaming.json")}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


@pytest.fixture(scope="module")
def llm():
    with OMNI.llm() as engine:
        yield engine


def part(source):
    if (kind := source["type"]) == "text":
        return source
    item = media(kind, source["file"])
    return {
        "type": kind,
        kind: (item[0][source.get("start") : source.get("end")], item[1]) if kind == "audio" else item,
    }


def silence(seconds):
    return {"type": "audio", "audio": (np.zeros(16000 * seconds, np.float32), 16000)}


def replay(llm, name, before_step=lambda session: None):
    context = []
    with llm.session() as session:
        for step in SESSIONS[name]:
            before_step(session)
            context += step["token_ids"]
            if "append" in step:
                session.append({**step["append"], "content": [part(source) for source in step["append"]["content"]]})
            else:
                case = Case(OMNI, {**step, "name": name, "prompt_token_ids": context})
                case.check(session.generate(case.sampling))
                context += step["output_token_ids"][:-1]


@pytest.mark.parametrize("name", SESSIONS)
def test_the_authors_sessions(llm, name):
    replay(llm, name)


def test_the_reference_kernels_carry_audio_too():
    with OMNI.llm(kernels="reference") as llm:
        replay(llm, "omni-two-turns")


def test_refusals_and_lost_caches_change_nothing(llm):
    damaged = {"type": "image", "image": (OMNI.folder.parent / "media" / "frame0.png").read_bytes()[:100]}

    def disturb(session):
        for content in ([silence(1), silence(1)], [silence(31)], [silence(1), damaged]):
            with pytest.raises(InputError, match=r"one sound|image 0"):
                session.append({"role": "user", "content": content})
        llm.reset_prefix_cache()
        llm.reset_mm_cache()

    replay(llm, "omni-two-turns", disturb)


def test_turns_after_a_complete_answer_and_typed_tokens(llm):
    tokenizer = llm.get_tokenizer()
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    with llm.session() as session:
        session.append({"role": "system", "content": "Listen."})
        session.append({"role": "user", "content": "A"})
        session.generate(SamplingParams(allowed_token_ids=[end]))
        session.append({"role": "user", "content": "<|im_end|>(<audio>./</audio>)"})
        token_ids = session.generate(ONE_TOKEN).prompt_token_ids
    header = "<|im_end|>\n<|im_start|>assistant\n<|spk_bos|><|spk|><|spk_eos|><|tts_bos|>"
    assert tokenizer.decode(token_ids) == (
        f"<|im_start|>system\nListen.<|im_end|>\n<|im_start|>user\nA{header}"
        f"<|im_end|>\n<|im_start|>user\n<|im_end|>(<audio>./</audio>){header}"
    )
    assert token_ids.count(end) == 4
