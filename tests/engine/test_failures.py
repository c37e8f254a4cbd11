"""A request that fails says why, fails alone, and frees what it held."""

import signal

import pytest

from omnizoo import LLM, EngineError, InputError, LoRARequest, SamplingParams

from .faulty import FAULTS, faulty_plugin
from .support import (
    IMAGE,
    QWEN,
    about,
    ask,
    assert_holds_nothing,
    assert_same,
    greedy,
    metrics,
    picture,
    truncated_jpeg,
)

BAD_PROMPTS = {
    r"image 0: it is not an image": about(b"plain text"),
    r"image 1 \(nowhere.png\).*No such file": about(picture(0), "nowhere.png"),
    r"image 0: the image cannot be decoded": about(truncated_jpeg()),
    r"2 image placeholder\(s\), but 1 image": about(picture(0), text=IMAGE),
    r"\d+ tokens, 38416 of them for media, and max_model_len=32768": about(*[picture(0, 2744, 2744).convert("1")] * 4)
    | {"mm_processor_kwargs": {"max_pixels": 10**8}},
    r"Unknown processor option 'max_pixel'. Did you mean 'max_pixels'": about()
    | {"mm_processor_kwargs": {"max_pixel": 1}},
    r"Did you mean 'multi_modal_data'": {"prompt": "Go", "multimodal_data": {}},
    r"takes no audio": {"prompt": "Go", "multi_modal_data": {"audio": [0.0] * 999}},
    r"token id 999999": [1, 999999],
    r"prompt is empty": "",
}


@pytest.mark.parametrize(("message", "prompt"), BAD_PROMPTS.items(), ids=range(len(BAD_PROMPTS)))
def test_a_bad_prompt_is_named_and_fails_alone(llm, plain, message, prompt):
    good = about(picture(1))
    with pytest.raises(InputError, match=f"Request 1: .*{message}"):
        llm.generate([good, prompt], greedy(), use_tqdm=False)
    first, bad = llm.generate([good, prompt], greedy(), use_tqdm=False, on_error="return")
    assert isinstance(bad.error, InputError)
    assert bad.outputs == []
    assert_same(first, ask(plain, good))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: LLM(QWEN.model, max_model_length=5), "Did you mean 'max_model_len'"),
        (lambda llm: LLM(QWEN.model, max_model_len=10**6), "context is 32768"),
        (lambda llm: LLM(QWEN.model, max_model_len=999, kv_cache_memory_bytes=99999), "max_model_len is 999"),
        (lambda llm: LLM(QWEN.model, mm_processor_kwargs={"num_crops": 4}), "Valid: .*max_pixels"),
        (lambda llm: SamplingParams(max_new_tokens=5), "Did you mean 'max_tokens'"),
        (lambda llm: SamplingParams(top_p=-0.1), "top_p must be"),
        (lambda llm: llm.generate("Go", use_tdqm=False), "Did you mean 'use_tqdm'"),
        (lambda llm: llm.chat([{"role": "user", "content": "Go"}], temperature=0), "SamplingParams"),
        (lambda llm: llm.generate("Go", greedy(logprobs=21)), "Raise max_logprobs"),
        (lambda llm: llm.generate("Go", greedy(logit_bias={10**6: 1})), "logit_bias has the token id"),
        (lambda llm: llm.generate(["a", "b"], [greedy()]), "1 entries for 2 prompts"),
        (lambda llm: llm.generate("Go", lora_request=LoRARequest("a", 1, "/no/such")), "adapter /no/such"),
        (lambda llm: llm.generate("Go", lora_request=LoRARequest("a", 1, None)), "lora_path must be"),
        (lambda llm: llm.generate("Go", on_error=["return"]), "value of on_error"),
        (lambda llm: llm.generate({"prompt": "Go", "media_io_kwargs": {"video": {1: 2}}}), "strings as keys"),
        (lambda llm: SamplingParams(structured_outputs={1: 2}), "strings as keys"),
        (lambda llm: llm.chat([{"role": "user", "content": "Go"}], add_generation_prompt="false"), "true or false"),
        (lambda llm: QWEN.llm(enable_lora=False).generate("Go", lora_request=LoRARequest("a", 1, ".")), "enable_lora"),
    ],
)
def test_a_bad_option_is_refused(llm, call, message):
    with pytest.raises(InputError, match=message):
        call(llm)


def test_a_plugins_faults_cost_only_their_requests(plain):
    with faulty_plugin() as name:
        faulty = QWEN.llm(plugin=name)
    prompts = [about(picture(0, width, 112)) for width in (112, *FAULTS, 196)]
    for _twice_since_no_failure_may_be_cached in range(2):
        first, *failed, last = faulty.generate(prompts, greedy(), use_tqdm=False, on_error="return")
        reasons = ["no pixels today", "more pieces than the 1", "no rows today", "shape [19, ", "NaN"]
        for output, reason in zip(failed, reasons, strict=True):
            assert isinstance(output.error, EngineError)
            assert reason in str(output.error)
        assert_same(first, ask(plain, prompts[0]))
        assert_same(last, ask(plain, prompts[-1]))
        assert_holds_nothing(metrics(faulty))


def test_a_step_that_fails_in_sampling_publishes_nothing(llm):
    prompt = {"prompt_token_ids": list(range(40))}
    with pytest.raises(InputError, match="leave no token"):
        ask(llm, prompt, SamplingParams(allowed_token_ids=[5], stop_token_ids=[5], min_tokens=2))
    assert [ask(llm, prompt).num_cached_tokens for _ in range(2)] == [0, 32]


def test_ctrl_c_leaves_the_engine_usable(llm, plain):
    class Interrupting:
        def __init__(self, **_):
            pass

        def __enter__(self):
            signal.raise_signal(signal.SIGINT)

        def __exit__(self, *_):
            pass

    with pytest.raises(KeyboardInterrupt):
        llm.generate([about(picture(0)), "Go"], greedy(None), use_tqdm=Interrupting)
    assert_holds_nothing(metrics(llm))
    assert_same(ask(llm, about(picture(0))), ask(plain, about(picture(0))))


@pytest.mark.parametrize("where", ["prompt", "content", "field"])
def test_endless_text_is_refused_from_its_beginning(llm, where):
    text = "word " * 4_000_000
    message = {"role": "user", "content": text} if where == "content" else {"role": "user", "content": "", "name": text}
    with pytest.raises(InputError, match=r"first \d{5,6} of 2000000\d characters .* max_model_len is 32768"):
        llm.generate(text) if where == "prompt" else llm.chat([message])
