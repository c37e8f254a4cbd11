import shutil

import pytest

from omnizoo import InputError, LoRARequest

from .support import QWEN, about, ask, assert_same, greedy, metrics, picture


def test_a_second_question_reuses_the_prefix(llm, plain):
    image = picture(0, 280, 280)
    assert ask(llm, about(image, text="What?")).num_cached_tokens == 0
    second = ask(llm, about(image.copy(), text="Where?"))
    assert second.num_cached_tokens >= 96
    assert_same(second, ask(plain, about(image, text="Where?")))


def test_requests_in_one_batch_share_a_prefix(llm):
    prompts = [about(picture(0, 280, 280), text=text) for text in ("What?", "Where?", "Who?")]
    cached = [output.num_cached_tokens for output in llm.generate(prompts, greedy(), use_tqdm=False)]
    assert cached[0] == 0
    assert min(cached[1:]) >= 96


def test_an_image_at_another_place_is_not_encoded_again(llm):
    before = metrics(llm)["mm_cache_hits"]
    ask(llm, about(picture(0)))
    assert metrics(llm)["mm_cache_hits"] == before
    ask(llm, about(picture(1), picture(0)))
    assert metrics(llm)["mm_cache_hits"] == before + 1


def with_one_pixel_changed():
    image = picture(0)
    image.putpixel((5, 5), (255 - image.getpixel((5, 5))[0], 0, 0))
    return about(image)


@pytest.mark.parametrize(
    "other",
    [
        with_one_pixel_changed(),
        about(picture(0, 84, 112)),  # the same bytes and the same number of tokens
        about(picture(0)) | {"mm_processor_kwargs": {"max_pixels": 4000}},
        about(picture(0)) | {"cache_salt": "tenant"},
    ],
    ids=["pixel", "shape", "options", "salt"],
)
def test_what_differs_shares_no_prefix(llm, plain, other):
    ask(llm, about(picture(0)))
    output = ask(llm, other)
    assert output.num_cached_tokens == 0
    assert_same(output, ask(plain, other))


def test_an_adapter_is_known_by_its_content(llm, plain, tmp_path):
    prompt, request = about(picture(0)), LoRARequest("mine", 1, tmp_path)
    for name in QWEN.adapters:
        original = QWEN.model / "adapters" / name
        shutil.copytree(original, tmp_path, dirs_exist_ok=True)
        output = ask(llm, prompt, lora_request=request)
        assert output.num_cached_tokens == 0
        assert_same(output, ask(plain, prompt, lora_request=LoRARequest(name, 2, original)))
    assert ask(llm, prompt, lora_request=LoRARequest("renamed", 3, original)).num_cached_tokens > 0


def test_resetting_forgets_prefixes(llm):
    ask(llm, about(picture(0)))
    assert llm.reset_prefix_cache()
    assert ask(llm, about(picture(0))).num_cached_tokens == 0


def test_a_uuid_stands_for_an_item_while_it_is_cached(llm, plain):
    def named(image, **extras):
        return about(image) | {"multi_modal_uuids": {"image": ["cat"]}} | extras

    wanted = ask(plain, about(picture(0)))
    assert_same(ask(llm, named(picture(0))), wanted)
    llm.reset_prefix_cache()
    assert_same(ask(llm, named(None)), wanted)
    part = {"type": "image_url", "image_url": None, "uuid": "cat"}
    by_name, by_content = ([{"role": "user", "content": [p]}] for p in (part, {"image_pil": picture(0)}))
    assert_same(llm.chat(by_name, greedy())[0], plain.chat(by_content, greedy())[0])
    for extras in ({"cache_salt": "other"}, {"mm_processor_kwargs": {"max_pixels": 4000}}):
        with pytest.raises(InputError, match="uuid is not in the cache"):
            ask(llm, named(None, **extras))
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    with pytest.raises(InputError, match="uuid is not in the cache"):
        ask(llm, named(None))
    with pytest.raises(InputError, match=r"2 id\(s\) for 1 image"):
        ask(llm, named(picture(0), multi_modal_uuids={"image": ["a", None]}))


def test_decode_settings_reach_the_keys(llm, plain):
    translucent = picture(0)
    translucent.putalpha(128)
    on_black = about(translucent) | {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    on_white, output = ask(llm, about(translucent)), ask(llm, on_black)
    assert output.outputs[0].cumulative_logprob != on_white.outputs[0].cumulative_logprob
    assert_same(output, ask(plain, on_black))


def test_a_vanished_file_fails_only_its_own_request(llm, plain, tmp_path):
    first, second = tmp_path / "first.png", tmp_path / "second.png"
    for path in (first, second):
        picture(0).save(path)

    class DeletingWhenRead(dict):
        def get(self, key, default=None):
            first.unlink(missing_ok=True)
            return super().get(key, default)

    lost, kept = llm.generate([about(first), DeletingWhenRead(about(second))], greedy(), on_error="return")
    assert "first.png" in str(lost.error)
    assert_same(kept, ask(plain, about(second)))
