"""Prompts for the tiny Qwen2-VL pack, and ways to compare and audit."""

import io
import itertools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import PIL.Image
import torch

from conformance import pack
from omnizoo import SamplingParams
from omnizoo.engine.runner import Runner
from omnizoo.model.decoder import Decoder

QWEN = pack("qwen2-vl")
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def picture(seed, width=112, height=84):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def about(*images, text="Say what you see in it, and take your time over the answer."):
    return {"prompt": "Look: " + IMAGE * len(images) + text, "multi_modal_data": {"image": list(images)}}


def user(*parts):
    return {"role": "user", "content": [p if isinstance(p, str) else {"type": "image", "image": p} for p in parts]}


def greedy(max_tokens=8, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0} | options)


def ask(llm, prompt, params=None, **options):
    return llm.generate(prompt, params or greedy(), use_tqdm=False, **options)[0]


def chosen_logprobs(answer):
    return [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]


def assert_same(got, wanted):
    assert got.prompt_token_ids == wanted.prompt_token_ids
    for answer, expected in zip(got.outputs, wanted.outputs, strict=True):
        assert (answer.token_ids, answer.text) == (expected.token_ids, expected.text)
        np.testing.assert_allclose(chosen_logprobs(answer), chosen_logprobs(expected), atol=2e-4)


def num_shared(first, second):
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def metrics(llm):
    return {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics()}


def assert_holds_nothing(figures):
    held = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "mm_cache_pinned_bytes")
    assert {name: figures[name] for name in held} == dict.fromkeys(held, 0)


def kv_bytes(num_pages):
    config = QWEN.json("files/config.json")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    return num_pages * 16 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size * 4


def truncated_jpeg():
    buffer = io.BytesIO()
    picture(0, 200, 200).save(buffer, "JPEG")
    return buffer.getvalue()[:5000]


def failing_every(period):
    """Steps of several sequences fail after all their work, and the pages and slots start out as NaN."""
    run, allocate, count = Decoder.__call__, Decoder.allocate_cache, itertools.count(1)

    def step(self, batch, cache):
        output = run(self, batch, cache)
        if len(batch.arrays["lengths"]) > 1 and next(count) % period == 0:
            raise MemoryError
        return output

    def poisoned(self, *sizes):
        for layer in (cache := allocate(self, *sizes)):
            layer.fill_(torch.nan)
        return cache

    return mock.patch.multiple(Decoder, __call__=step, allocate_cache=poisoned)


@contextmanager
def running_ahead(is_on=True):
    """Engines that start within launch each step ahead as on a GPU, and so draft nothing."""
    if not is_on:
        yield
        return
    with (
        mock.patch.object(Runner, "never_waits", True),
        mock.patch("omnizoo.engine.engine.longest_draft", lambda *_: 0),
    ):
        yield
