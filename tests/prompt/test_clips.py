import numpy as np
import pytest
import soundfile

from conformance import pack
from media.clips import write_clip
from omnizoo import InputError, SamplingParams
from omnizoo.media import load_video

GREEDY = SamplingParams(temperature=0, max_tokens=2, logprobs=0)


def asking(*sources, kind="video", **keys):
    return [{"role": "user", "content": [*({"type": kind, kind: source, **keys} for source in sources), "What?"]}]


def run(llm, messages):
    return llm.chat(messages, GREEDY, use_tqdm=False)[0]


def assert_same(one, other):
    assert one.prompt_token_ids == other.prompt_token_ids
    assert one.outputs[0].cumulative_logprob == pytest.approx(other.outputs[0].cumulative_logprob, abs=1e-5)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "twenty-seconds.mp4", count=200)


@pytest.fixture(scope="module")
def llm():
    return pack("qwen2.5-vl").llm(max_model_len=1024)


def test_a_file_shrunk_while_decoding_gives_what_its_frames_give(llm, clip):
    from_file = run(llm, asking(clip, fps=0.3, max_pixels=3136))
    assert_same(from_file, run(llm, asking(load_video(clip, num_frames=6), max_pixels=3136)))
    assert not from_file.warnings


def test_a_small_clip_is_scaled_up_as_the_authors_do(llm, clip):
    two, four = (llm.count_tokens(asking(clip, nframes=count)) for count in (2, 4))
    assert four - two == 128


def test_long_clips_share_the_context_and_leave_room_for_the_answer(llm, clip):
    messages = asking(clip, clip.read_bytes())
    output = run(llm, messages)
    assert 512 < len(output.prompt_token_ids) <= 768
    assert llm.count_tokens(messages) == len(output.prompt_token_ids)
    assert sum("fitted to max_model_len=1024" in warning for warning in output.warnings) == 2


def test_only_the_frames_that_fit_are_taken(clip):
    llm = pack("minicpm-v-2.6").llm(max_model_len=256, limit_mm_per_prompt={"video": 1})
    output = run(llm, asking(clip, uuid="clip"))
    (count,) = [int(warning.split("thinned to ")[1].split()[0]) for warning in output.warnings if "thinned" in warning]
    frames = load_video(clip, fps=1).frames[np.linspace(0, 19, count).round().astype(int)]
    assert_same(output, run(llm, asking(frames)))


def test_media_io_kwargs_overrides_the_family(llm, clip):
    text = "<|vision_start|><|video_pad|><|vision_end|>"
    prompt = {"prompt": text, "multi_modal_data": {"video": clip}, "media_io_kwargs": {"video": {"num_frames": 6}}}
    assert llm.count_tokens(prompt) == 2 + 3 * 128


@pytest.mark.parametrize("limit", [{"max_video_seconds": 5}, {"max_pixels": 100}, {"max_clip_bytes": 100}])
def test_a_refusal_names_its_limit(clip, limit):
    with pytest.raises(InputError, match=next(iter(limit))):
        run(pack("qwen2.5-vl").llm(media_limits=limit), asking(clip))


def test_a_sound_file_gives_what_its_samples_give(tmp_path):
    llm = pack("qwen2-audio").llm(media_limits={"max_audio_seconds": 2})
    soundfile.write(path := tmp_path / "a.flac", np.sin(np.arange(50_001) / 9) / 2, 44100)
    assert_same(run(llm, asking(path, kind="audio")), run(llm, asking(soundfile.read(path), kind="audio")))
    soundfile.write(path, np.zeros(20_000), 8000)
    with pytest.raises(InputError, match="max_audio_seconds"):
        run(llm, asking(path, kind="audio"))


def test_a_family_without_audio_refuses_use_audio(llm, clip):
    with pytest.raises(InputError, match=r"takes no audio\. Leave out use_audio"):
        run(llm, asking(clip, use_audio=True))
    assert llm.count_tokens(asking(clip, use_audio=False)) == llm.count_tokens(asking(clip))
