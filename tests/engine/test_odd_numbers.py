"""Whatever stands where a number belongs gets an `InputError`, never a bare exception or a guess."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from omnizoo import EngineArgs, InputError, SamplingParams
from omnizoo.media import load_audio, load_video

from .support import QWEN, about, ask, greedy, picture

ODD = [10**400, -(10**5000), float("nan"), np.array([1, 2]), torch.ones(2), True, np.True_]
FRAMES = np.zeros((2, 56, 56, 3), np.uint8)


def numeric(cls):
    return [
        f.name
        for f in dataclasses.fields(cls)
        if re.fullmatch(r"<class '(int|float)'>|(int|float) \| None", str(f.type))
    ]


PLACES = {
    **{name: lambda llm, v, name=name: SamplingParams(**{name: v}) for name in numeric(SamplingParams)},
    **{f"engine {name}": lambda llm, v, name=name: QWEN.llm(**{name: v}) for name in numeric(EngineArgs)},
    "stop_token_ids": lambda llm, v: ask(llm, "Go", greedy(stop_token_ids=[v])),
    "logit_bias": lambda llm, v: ask(llm, "Go", greedy(logit_bias={1: v})),
    "prompt_token_ids": lambda llm, v: ask(llm, {"prompt_token_ids": [5, v]}),
    "priority": lambda llm, v: ask(llm, "Go", priority=v),
    "max_pixels": lambda llm, v: ask(llm, about(picture(0)), mm_processor_kwargs={"max_pixels": v}),
    "dpi": lambda llm, v: ask(llm, about(picture(0)) | {"media_io_kwargs": {"image": {"dpi": v}}}),
    "limit": lambda llm, v: QWEN.llm(limit_mm_per_prompt={"image": {"width": v}}),
    "fps": lambda llm, v: load_video((FRAMES, {"fps": v})),
    "frames_indices": lambda llm, v: load_video((FRAMES, {"fps": 2, "frames_indices": [0, v]})),
    "sample_rate": lambda llm, v: load_audio((np.zeros(99), v), 16000),
}


@pytest.mark.parametrize("place", PLACES)
def test_it_is_refused(llm, place):
    for value in ODD:
        with pytest.raises(InputError):
            PLACES[place](llm, value)


def test_numpys_numbers_are_numbers(llm):
    params = SamplingParams(max_tokens=np.int64(3), temperature=np.float32(0), ignore_eos=True)
    assert (
        ask(llm, "Go", params, priority=np.int32(1)).outputs[0].token_ids
        == ask(llm, "Go", greedy(3)).outputs[0].token_ids
    )


@pytest.mark.parametrize("bias", [torch.tensor(1.5), np.array(1.5), np.float32(1.5)])
def test_a_bias_may_come_straight_from_a_tensor(bias):
    assert SamplingParams(logit_bias={1: bias}).logit_bias == {1: 1.5}
