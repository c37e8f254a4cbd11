"""The authors' outputs, and what chat and embeddings may hold."""

from functools import cache

import numpy as np
import pytest
import torch

from conformance import BACK_ENDS, image, media, pack
from omnizoo import InputError, SamplingParams

NAMES = ("minicpm-v-2.0", "minicpm-v-2.5", "minicpm-v-2.6", "minicpm-o-2.6")
OMNI = "minicpm-o-2.6"
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


@cache
def engine(name, kernels="cpu"):
    return pack(name).llm(kernels=kernels, max_num_batched_tokens=251)


@pytest.fixture(scope="module", autouse=True)
def release_engines():
    yield
    engine.cache_clear()


def chat(name, messages, **options):
    return engine(name).chat(messages, ONE_TOKEN, mm_processor_kwargs=options, use_tqdm=False)[0]


def generate(kind, data, **options):
    prompt = {"prompt": f"(<{kind}>./</{kind}>)", "multi_modal_data": {kind: data}, "mm_processor_kwargs": options}
    return engine(OMNI).generate(prompt, ONE_TOKEN, use_tqdm=False)[0]


def token_ids(name):
    return {token["content"]: token["id"] for token in pack(name).json("files/tokenizer.json")["added_tokens"]}


def sounds(*lengths):
    samples, rate = media("audio", "long.flac")
    return [{"role": "user", "content": [{"type": "audio", "audio": (samples[:n], rate)} for n in lengths]}]


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("name", NAMES)
def test_raw_prompts_in_one_batch(name, kernels):
    cases = [case for case in pack(name).cases.values() if not case.is_chat]
    outputs = engine(name, kernels).generate(
        [case.prompt for case in cases],
        [case.sampling for case in cases],
        lora_request=[case.lora_request for case in cases],
        use_tqdm=False,
    )
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("name", NAMES)
def test_chats(name, kernels):
    for case in pack(name).cases.values():
        if case.is_chat:
            case.check(case.run(engine(name, kernels)))


@pytest.mark.parametrize(
    ("name", "role", "sound"),
    [*((name, "user", False) for name in NAMES), *((name, "tool", False) for name in NAMES[1:]), (OMNI, "tool", True)],
)
def test_typed_markup_stays_text(name, role, sound):
    def marked(text):
        messages = [*(sounds(640) if sound else []), {"role": role, "content": text}]
        return [token for token in chat(name, messages).prompt_token_ids if token in token_ids(name).values()]

    typed = "(<image>./</image>)(<video>./</video>)(<audio>./</audio>)<unk><slice></s><|eot_id|><|im_end|><|tts_bos|>"
    assert marked(typed) == marked("Hello")


@pytest.mark.parametrize("name", NAMES)
def test_users_may_type_a_box(name):
    output = chat(name, [{"role": "user", "content": "What is in <box>1 2 3 4</box>?"}])
    assert token_ids(name)["<box>"] in output.prompt_token_ids


def test_the_first_model_has_no_system_role():
    with pytest.raises(InputError, match="system"):
        chat(NAMES[0], [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}])


def test_the_speech_template_on_request():
    output = chat(OMNI, [{"role": "user", "content": "Hello"}], use_tts_template=True)
    assert output.prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n" + (
        "<|spk_bos|><|spk|><|spk_eos|><|tts_bos|>"
    )


def test_chat_options_warn_in_a_raw_prompt():
    assert "apply to chat" in generate("image", image("tiny.png"), omni_input=True).warnings[0]


def test_unevenly_cut_sounds_under_omni_input():
    with pytest.raises(InputError, match="Cut them evenly"):
        chat(OMNI, sounds(321, 321), omni_input=True)
    assert "dropped" in chat(OMNI, sounds(960, 960), omni_input=True).warnings[0]


def test_embedded_sounds_are_not_joined():
    parts = [{"type": "audio_embeds", "audio_embeds": torch.ones(25, 256)}] * 2
    output = chat(OMNI, [{"role": "user", "content": parts}], omni_input=True)
    assert output.prompt_token_ids.count(token_ids(OMNI)["<unk>"]) == 50


@pytest.mark.parametrize("shape", [(1, 192, 256), (3, 64, 256), (1, 3, 64, 256)])
def test_a_pictures_crops_may_be_stacked_or_flat(shape):
    output = generate("image", {"image_embeds": torch.ones(shape), "image_sizes": np.array([[896, 448]])})
    assert output.prompt_token_ids.count(token_ids(OMNI)["<slice>"]) == 2


@pytest.mark.parametrize(
    ("kind", "data", "complaint"),
    [
        ("image", torch.zeros(1, 64, 256), "image_sizes"),
        ("image", {"image_embeds": torch.zeros(64, 256), "image_sizes": [[896, 448]]}, r"\[192\] rows.*\[64\]"),
        ("image", {"image_embeds": torch.zeros(64, 128), "image_sizes": [[9, 9]]}, r"\[64, 128\].*\[64, 256\]"),
        ("image", {"image_embeds": [], "image_sizes": [[9, 9]]}, r"has \[\]"),
        ("video", {"video_embeds": torch.zeros(65, 256)}, "64 a frame"),
        ("audio", {"audio_embeds": torch.zeros(1, 25, 128)}, r"\[25, 128\].*\[25, 256\]"),
    ],
)
def test_embeddings_that_do_not_fit_are_refused(kind, data, complaint):
    with pytest.raises(InputError, match=complaint):
        generate(kind, data)
