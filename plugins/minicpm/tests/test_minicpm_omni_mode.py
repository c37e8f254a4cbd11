"""`use_audio`, held against the same units built by hand."""

import av
import numpy as np
import pytest

from conformance import pack
from media.clips import numbered
from omnizoo import InputError, SamplingParams
from omnizoo.media import blobs, load_audio, load_video

RATE = 16000
AUTHORS = {"omni_input": True, "max_slice_nums": 1, "use_image_id": False}
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    return pack("minicpm-o-2.6").llm(max_model_len=640, dtype="float32")


def noise(length):
    return np.random.default_rng(round(length * 1000)).integers(-9000, 9000, round(length * RATE), np.int16)


def write_talk(path, length, samples=None, delay=0):
    """Ten numbered frames a second. The sound is lossless, except in MP4."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=10)
        video.width, video.height = 128, 64
        if samples is not None:
            audio = container.add_stream("aac" if path.suffix == ".mp4" else "pcm_s16le", rate=RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = RATE, delay * RATE
            container.mux([*audio.encode(frame), *audio.encode(None)])
        for number in range(round(10 * length)):
            container.mux(video.encode(av.VideoFrame.from_ndarray(numbered(number), format="rgb24")))
        container.mux(video.encode(None))
    return path


def watching(path, **keys):
    return {"type": "video", "video": path, "use_audio": True, **keys}


def by_hand(path, samples):
    frames, parts = load_video(path).frames, []
    for second, start in enumerate(range(0, len(samples), RATE)):
        parts += ["<unit>", {"type": "image", "image": frames[min(10 * second, len(frames) - 1)]}]
        parts += [{"type": "audio", "audio": (samples[start : start + RATE], RATE)}]
    return parts


def ask(llm, parts, options=None):
    messages = [{"role": "user", "content": [*parts, "What happens?"]}]
    output = llm.chat(messages, GREEDY, mm_processor_kwargs=options, use_tqdm=False)[0]
    assert llm.count_tokens(messages, options) == len(output.prompt_token_ids)
    return output


def assert_same(llm, parts, expected_parts, *warnings):
    output, expected = ask(llm, parts), ask(llm, expected_parts, AUTHORS)
    assert output.prompt_token_ids == expected.prompt_token_ids
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-5)
    assert len(output.warnings) == len(warnings), output.warnings
    assert all(part in whole for part, whole in zip(warnings, output.warnings, strict=True)), output.warnings


def test_an_mp4_equals_its_units_and_is_decoded_in_one_pass(llm, tmp_path, monkeypatch):
    path, calls, run = write_talk(tmp_path / "talk.mp4", 3, noise(3)), [], blobs.run_in_worker
    units = by_hand(path, load_audio(path, RATE).samples[: 3 * RATE])
    monkeypatch.setattr(blobs, "run_in_worker", lambda f, *a, **k: calls.append(f.__name__) or run(f, *a, **k))
    assert_same(llm, [watching(path)], units)
    assert calls.count("decode_frames") == 1


@pytest.mark.parametrize(
    ("length", "sound", "delay", "expected", "warning"),
    [
        (2, None, 0, np.zeros(2 * RATE), "no sound track"),
        (1.5, noise(1.5), 0, noise(1.5), "partial second of 0.50 s"),
        (1.1, noise(1.01), 0, noise(1.01)[:RATE], "too short to hear"),
        (1, noise(2), 0, noise(2), "outlasts its frames"),
        (3, noise(1), 1, np.pad(noise(1), RATE), "ends 1.0 s before"),
        (20, noise(20), 0, noise(20)[: 4 * RATE], "only its first 4 s fit max_model_len=640"),
    ],
    ids=["silent", "partial", "sliver", "longer sound", "late and short sound", "longer than the context"],
)
def test_an_uneven_clip_gets_a_warning(llm, tmp_path, length, sound, delay, expected, warning):
    path = write_talk(tmp_path / "talk.mkv", length, sound, delay)
    assert_same(llm, [watching(path)], by_hand(path, expected), warning)


def test_a_partial_second_is_filled_when_more_sound_follows(llm, tmp_path):
    first, second = write_talk(tmp_path / "a.mkv", 0.3, noise(0.3)), write_talk(tmp_path / "b.mkv", 1, noise(1))
    expected = by_hand(first, np.pad(noise(0.3), (0, 11200))) + by_hand(second, noise(1))
    assert_same(llm, [watching(first), watching(second)], expected, "silence fills the rest")


@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        (watching(np.zeros((2, 32, 32, 3), np.uint8)), "needs a video file"),
        (watching("talk.mp4", use_audio="yes"), "true or false"),
        (watching("talk.mp4", uuid="a"), "takes no uuid"),
        (watching("talk.mp4", fps=2), "fps"),
    ],
)
def test_what_cannot_work_is_refused(llm, part, complaint):
    with pytest.raises(InputError, match=complaint):
        llm.count_tokens([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_units_count_towards_the_limits_on_images_and_sounds(tmp_path, kind):
    parts = [watching(write_talk(tmp_path / "talk.mkv", 3, noise(3)))]
    two, none = (pack("minicpm-o-2.6").llm(max_model_len=640, limit_mm_per_prompt={kind: most}) for most in (2, 0))
    assert "only its first 2 s were taken" in ask(two, parts).warnings[0]
    with pytest.raises(InputError, match=f"At most 0 {kind}"):
        ask(none, parts)
