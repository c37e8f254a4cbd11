"""A video's frame rate: where it comes from, what it changes, and where it cannot."""

import numpy as np
import pytest
import torch

from conformance import pack
from conformance.families import embeddings_of, modality_of, prompt_builder
from omnizoo import InputError
from omnizoo.plugin import Budget, Video, VideoSize
from omnizoo.prompt.inputs import read_prompt

OLDER, PACK = pack("qwen2-vl"), pack("qwen2.5-vl")
CASE = PACK.cases["video-fractional-step"]  # ten frames, three a second
(FRAMES,) = CASE.prompt["multi_modal_data"]["video"]
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def llm():
    return PACK.llm()


def run(llm, video, **options):
    prompt = CASE.prompt | {"multi_modal_data": {"video": video}}
    prompt["mm_processor_kwargs"] = {"max_pixels": CASE.options["max_pixels"], **options}
    return llm.generate(prompt, CASE.sampling, use_tqdm=False)[0]


@pytest.mark.parametrize(
    "video",
    [
        (FRAMES, {"fps": 3}),
        (FRAMES, {"fps": 30, "frames_indices": range(0, 100, 11), "total_num_frames": 100}),
        Video(FRAMES, tuple(0.1 + index / 3 for index in range(10))),
    ],
    ids=["rate", "sampled-from-a-file", "timestamps"],
)
def test_a_videos_own_timing_gives_its_rate_and_comes_before_fps(llm, video):
    for options, warned in [({}, False), ({"fps": 3}, False), ({"fps": 1}, True)]:
        output = run(llm, video, **options)
        CASE.check(output)
        assert list(output.warnings) == ["video 0: fps=1 has no effect: the video's own timing gives 3."] * warned


def test_each_video_may_have_its_own_fps():
    videos = [np.zeros((6, 56, 56, 3), np.uint8)] * 2
    given = read_prompt({"prompt": VIDEO * 2, "multi_modal_data": {"video": videos}}, {"fps": [0.5, 3]})
    spans = prompt_builder(PACK.model).build(given).spans
    assert [span.positions[::4, 0].tolist() for span in spans] == [[0, 8, 16], [0, 1, 2]]


@pytest.mark.parametrize(("fps", "complaint"), [(0, "above 0"), ([1, 2], "2 value"), (1e-310, "too long")])
def test_a_bad_fps_is_refused(llm, fps, complaint):
    with pytest.raises(InputError, match=complaint):
        run(llm, FRAMES, fps=fps)


def test_a_video_may_last_beyond_the_context(llm):
    assert len(run(llm, FRAMES, fps=1e-5).outputs[0].token_ids) == CASE.sampling.max_tokens


def test_a_thinned_video_keeps_its_pace():
    videos, size = modality_of(PACK.model, "video"), VideoSize(width=56, height=56, num_frames=16)
    assert videos.layout(size, videos.options, Budget(max_rows=16)).times == (0, 4, 8, 12)


def test_qwen2_takes_fps_and_says_that_it_changes_nothing():
    case, llm = OLDER.cases["video-then-image"], OLDER.llm()
    assert not case.run(llm).warnings
    prompt = case.prompt | {"mm_processor_kwargs": (case.options or {}) | {"fps": 0.5}}
    (output,) = llm.generate(prompt, case.sampling, use_tqdm=False)
    case.check(output)
    assert list(output.warnings) == ["video 0: fps has no effect: this model ignores the frame rate."]


def test_embeddings_carry_their_rate_or_take_fps(llm):
    data = embeddings_of(PACK.model, "video", [Video(FRAMES)], **CASE.options)
    CASE.check(run(llm, data))
    assert data.pop("second_per_grid_ts").tolist() == [2 / 3]
    CASE.check(run(llm, data, fps=3))
    for wrong in ([1, 1], [0], "fast", torch.tensor([torch.nan])):
        with pytest.raises(InputError, match="second_per_grid_ts must hold"):
            run(llm, data | {"second_per_grid_ts": wrong})
