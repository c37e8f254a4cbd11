"""Token counts, budgets and worst cases."""

import math
import random

import numpy as np
import PIL.Image
import pytest

from conformance import pack
from conformance.families import modality_of, prompt_builder
from omnizoo import InputError
from omnizoo.plugin import AudioSize, Budget, ImageSize, Limit, Video, VideoSize
from omnizoo.prompt.inputs import read_prompt

NAMES = ("minicpm-v-2.0", "minicpm-v-2.5", "minicpm-v-2.6", "minicpm-o-2.6")


def modality(kind, name="minicpm-o-2.6"):
    return modality_of(pack(name).model, kind)


def spread(rng, low, high):
    """An integer that is as likely to be small as large."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def prompt_for(entry):
    if "samples" in entry:
        kind, item = "audio", (np.zeros(entry["samples"], np.float32), 16000)
    else:
        kind, item = "image", PIL.Image.new("1", (entry["width"], entry["height"]))
    prompt = {"prompt": f"(<{kind}>./</{kind}>)", "multi_modal_data": {kind: item}}
    return read_prompt(prompt, entry.get("mm_processor_kwargs"))


@pytest.mark.parametrize("name", NAMES)
def test_expanded_sizes(name):
    builder = prompt_builder(pack(name).model)
    for entry in pack(name).json("expanded-sizes.json"):
        if "error" in entry:
            with pytest.raises(InputError):
                builder.build(prompt_for(entry))
            continue
        prompt = builder.build(prompt_for(entry))
        layout = prompt.spans[0].item.layout
        assert len(prompt.token_ids) - len(builder.tokenizer.prefix) == entry["expansion_length"], entry
        assert layout.num_rows == entry["tokens"], entry
        if "overview_size" in entry:
            assert [14 * side for side in layout.overview] == entry["overview_size"], entry
            assert [14 * side for side in layout.slice] == (entry["slice_size"] or [0, 0]), entry
            assert list(layout.grid) == (entry["grid_cols_rows"] or [0, 0]), entry


def test_no_picture_costs_more_than_the_dummies():
    images, rng = modality("image"), random.Random(0)
    for _ in range(60):
        limit = Limit(**{side: spread(rng, 30, 6000) for side in ("width", "height") if rng.random() < 0.9})
        options = images.options.updated({"max_slice_nums": rng.randint(1, 20)})
        width, height = limit.width or 10**6, limit.height or 10**6
        dummies = images.dummy(limit, options)
        assert all(size.width <= width and size.height <= height for size in dummies)
        worst = [images.layout(size, options, Budget()) for size in dummies]
        for _ in range(150):
            across, down = (rng.choice([side, rng.randint(1, side), spread(rng, 1, side)]) for side in (width, height))
            layout = images.layout(ImageSize(width=across, height=down), options, Budget())
            assert layout.num_rows <= worst[0].num_rows, (limit, options, layout)
            assert max(layout.piece_costs) <= max(worst[1].piece_costs), (limit, options, layout)


def test_no_sound_or_video_costs_more_than_its_dummy():
    sounds, videos, rng = modality("audio"), modality("video"), random.Random(0)
    for _ in range(30):
        width, height, frames, length = (spread(rng, 400, most) for most in (2000, 2000, 500, 2_000_000))
        limit = Limit(width=width, height=height, num_frames=frames, length=length)
        clip = VideoSize(width=spread(rng, 1, width), height=spread(rng, 1, height), num_frames=rng.randint(1, frames))
        for own, size in ((sounds, AudioSize(num_samples=rng.randint(321, length))), (videos, clip)):
            worst, layout = (own.layout(s, own.options, Budget()) for s in (*own.dummy(limit, own.options), size))
            assert layout.num_rows <= worst.num_rows
            assert max(layout.piece_costs) <= max(worst.piece_costs)


@pytest.mark.parametrize(
    ("name", "kind"), [("minicpm-v-2.5", "image"), ("minicpm-v-2.6", "image"), ("minicpm-v-2.6", "video")]
)
def test_budgets_are_met_with_a_warning(name, kind):
    own, rng = modality(kind, name), random.Random(1)
    for _ in range(15):
        width, height = spread(rng, 1, 1200), spread(rng, 300, 1200)
        if kind == "image":
            item, size = PIL.Image.new("RGB", (width, height)), ImageSize(width=width, height=height)
        else:
            item = Video(np.zeros((5, height, width, 3), np.uint8))
            size = VideoSize(width=width, height=height, num_frames=5)
        budget = Budget(max_rows=rng.randint(96, 400), max_piece_cost=rng.choice([None, spread(rng, 1, 1500)]))
        layout = own.layout(size, own.options, budget)
        assert budget.allows(layout)
        assert bool(layout.warnings) != budget.allows(own.layout(size, own.options, Budget()))
        pieces = list(own.preprocess(item, layout))
        assert len(pieces) == len(layout.piece_costs)
        assert all(p.values[0].numel() <= cost * 14**2 for p, cost in zip(pieces, layout.piece_costs, strict=True))


def test_a_needle_is_squeezed_with_a_warning():
    images = modality("image")
    layout = images.layout(ImageSize(width=1, height=100_000), images.options, Budget())
    assert layout.piece_costs == (4096,)
    assert "scaled down" in layout.warnings[0]


def test_a_sound_over_the_budget_is_refused():
    sounds = modality("audio")
    with pytest.raises(InputError, match="shorter sound"):
        sounds.layout(AudioSize(num_samples=32000), sounds.options, Budget(max_rows=49))
