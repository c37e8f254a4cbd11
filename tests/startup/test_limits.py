import numpy as np
import pytest
from PIL import Image

from conformance import pack
from omnizoo import LLM, InputError, SamplingParams

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=3)


def start(name, limits=None, **options):
    return LLM(pack(name).model, limit_mm_per_prompt=limits, **options)


def ask(llm, kind, *items, **options):
    content = [*({"type": kind, kind: item} for item in items), "What is this?"]
    return llm.chat([{"role": "user", "content": content}], ONE, mm_processor_kwargs=options or None)[0]


def picture(width, height):
    return Image.linear_gradient("L").resize((width, height))


def silence(num_samples):
    return np.zeros(num_samples, np.float32), 16000


@pytest.mark.parametrize("name", ["qwen2-vl", "phi3.5-vision", "minicpm-v-2.6"])
def test_a_larger_image_shrinks_and_one_within_the_size_is_untouched(name):
    free, limited = start(name), start(name, {"image": {"width": 900, "height": 100}})
    within, large = picture(900, 100), picture(1200, 1200)
    assert ask(limited, "image", within).outputs[0].logprobs == ask(free, "image", within).outputs[0].logprobs
    assert not ask(limited, "image", within).warnings
    if name != "phi3.5-vision":  # which scales small pictures up, so that the limit already allows every crop
        shrunk = ask(limited, "image", large)
        assert shrunk.warnings
        assert len(shrunk.prompt_token_ids) < len(ask(free, "image", large).prompt_token_ids)


def test_a_request_cannot_lift_a_declared_size():
    llm = start("qwen2-vl", {"image": {"count": 1, "width": 224, "height": 224}, "video": 0})
    full = len(ask(llm, "image", picture(224, 224)).prompt_token_ids)
    assert len(ask(llm, "image", picture(224, 224), min_pixels=10**6).prompt_token_ids) == full
    with pytest.raises(InputError, match=r"At most 1 image.*limit_mm_per_prompt"):
        ask(llm, "image", picture(56, 56), picture(56, 56))


def test_a_video_costs_no_more_than_its_declared_size():
    llm = start("qwen2-vl", {"video": {"num_frames": 4, "width": 224, "height": 224}})
    declared, long = (ask(llm, "video", np.zeros((count, 224, 224, 3), np.uint8)) for count in (4, 40))
    assert len(long.prompt_token_ids) <= len(declared.prompt_token_ids)
    assert (bool(declared.warnings), bool(long.warnings)) == (False, True)


def test_a_sound_is_refused_from_one_sample_too_many():
    llm = start("qwen2-audio", {"audio": {"count": 1, "length": 16000}, "image": 0})
    assert ask(llm, "audio", silence(16000)).outputs[0].token_ids
    with pytest.raises(InputError, match=r"16001 samples.*limit_mm_per_prompt"):
        ask(llm, "audio", silence(16001))


def test_undeclared_options_rise_as_far_as_memory_allows():
    options = {"mm_processor_kwargs": {"max_pixels": 3136}}
    image = picture(1120, 1120)
    raised = ask(start("qwen2-vl", **options), "image", image, max_pixels=2**21)
    assert raised.prompt_token_ids == ask(start("qwen2-vl"), "image", image, max_pixels=2**21).prompt_token_ids
    tight = start("qwen2-vl", memory="128MiB", **options)
    with pytest.raises(InputError, match=r"memory allows.*mm_processor_kwargs"):
        ask(tight, "image", image, max_pixels=2**21)
    assert ask(tight, "image", image).outputs[0].token_ids


def test_text_only_loads_no_encoder():
    llm = start("qwen2-vl", language_model_only=True)
    assert llm.memory_plan.encoder_bytes == 0
    assert llm.memory_plan.weight_bytes < start("qwen2-vl", {"image": 0}).memory_plan.weight_bytes
    with pytest.raises(InputError, match=r"language_model_only.*limit_mm_per_prompt"):
        ask(llm, "image", picture(56, 56))


@pytest.mark.parametrize(
    "limits",
    [{"image": {"length": 5}}, {"image": {"width": 0}}, {"image": -1}, {"image": "2"}, {"audio": {"length": 9}}],
)
def test_bad_limits_are_named(limits):
    with pytest.raises(InputError, match="limit_mm_per_prompt"):
        start("qwen2-vl", limits)


def test_a_length_bounds_each_sound_and_not_those_that_are_joined():
    omni = pack("minicpm-o-2.6")
    case = omni.cases["omni-chat"]
    case.check(case.run(omni.llm(limit_mm_per_prompt={"audio": {"length": 16000}})))


def test_encode_keeps_to_the_limits_of_a_prompt(caplog):
    limited = start("qwen2-vl", {"image": {"count": 1, "width": 224, "height": 224}})
    assert limited.encode({"image": picture(1200, 1200)})["image"]["image_grid_thw"].tolist() == [[1, 16, 16]]
    assert "encode: image 0" in caplog.text
    with pytest.raises(InputError, match="At most 1 image"):
        limited.encode({"image": [picture(56, 56)] * 2})
    with pytest.raises(InputError, match="max_model_len=256"):
        start("qwen2-vl", max_model_len=256).encode({"image": picture(1200, 1200)})
