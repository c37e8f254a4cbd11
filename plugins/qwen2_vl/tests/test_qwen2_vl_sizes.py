"""Token counts, options, budgets and worst cases."""

import math
import random

import numpy as np
import PIL.Image
import pytest

from conformance import pack
from conformance.families import modality_of, size_of
from omnizoo import InputError
from omnizoo.plugin import Budget, ImageSize, Limit, Video, VideoSize

PACK = pack("qwen2-vl")


@pytest.fixture(scope="module")
def llm():
    return PACK.llm()


@pytest.fixture(scope="module")
def images():
    return modality_of(PACK.model, "image")


@pytest.fixture(scope="module")
def videos():
    return modality_of(PACK.model, "video")


def image_tokens(llm, width, height, options):
    prompt = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>",
        "multi_modal_data": {"image": PIL.Image.new("1", (width, height))},
    }
    return llm.count_tokens(prompt, mm_processor_kwargs=options) - 2


def spread(rng, low, high):
    """An integer that is as likely to be small as large."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


@pytest.fixture(scope="module")
def llms(llm):
    return {"qwen2-vl": llm, "qwen2.5-vl": pack("qwen2.5-vl").llm()}


@pytest.mark.parametrize(
    ("name", "entry"),
    [(name, entry) for name in ("qwen2-vl", "qwen2.5-vl") for entry in pack(name).json("expanded-sizes.json")],
)
def test_expanded_size(llms, name, entry):
    arguments = (llms[name], entry["width"], entry["height"], entry["mm_processor_kwargs"])
    if "error" in entry:
        with pytest.raises(InputError, match=entry["error"]):
            image_tokens(*arguments)
    else:
        assert image_tokens(*arguments) == entry["tokens"]


@pytest.mark.parametrize(
    ("engine", "own", "tokens"),
    [
        (None, {"size": {"longest_edge": 150528}}, 176),
        (None, {"size": {"max_pixels": 150528}}, 176),
        (None, {"size": {"longest_edge": 784}, "max_pixels": 150528}, 176),
        ({"max_pixels": 784}, {"size": {"shortest_edge": 3136, "longest_edge": 150528}}, 176),
        ({"size": {"longest_edge": 150528}}, {"min_pixels": 784}, 176),
        ({"max_pixels": 150528}, {"max_pixels": 12845056}, 3577),
    ],
)
def test_size_is_another_spelling_in_each_layer(engine, own, tokens):
    assert image_tokens(PACK.llm(mm_processor_kwargs=engine), 2048, 1365, own) == tokens


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": 448}, "shortest_edge"),
        ({"size": {"height": 448, "width": 448}}, "shortest_edge"),
        ({"size": {"longest_edge": "many"}}, "must be an integer"),
        ({"max_pixels": 0}, "at least 1"),
        ({"max_pixel": 784}, "Did you mean 'max_pixels'"),
    ],
)
def test_bad_options_are_refused(llm, options, complaint):
    with pytest.raises(InputError, match=complaint):
        image_tokens(llm, 100, 100, options)


def test_a_video_of_absurdly_many_tokens_is_refused_before_they_are_listed(llm):
    prompt = {
        "prompt": "<|vision_start|><|video_pad|><|vision_end|>",
        "multi_modal_data": {"video": np.zeros((200, 1, 1, 3), np.uint8)},
    }
    with pytest.raises(InputError, match=f"media take {100 * 250**2} tokens"):
        llm.count_tokens(prompt, mm_processor_kwargs={"min_pixels": 7000**2, "max_pixels": 7000**2})


def test_the_dummy_of_the_published_options_has_16384_tokens(images):
    (size,) = images.dummy(Limit(), images.options)
    assert images.layout(size, images.options, Budget()).grid == (1, 128, 128)


@pytest.mark.parametrize("seed", range(25))
def test_no_picture_within_the_limit_costs_more_than_the_dummy(images, seed):
    rng = random.Random(seed)
    short = spread(rng, 1, 80)
    width, height = rng.sample([short, rng.randint(short, 6400 // short)], 2)
    most = spread(rng, 500, 20_000)
    least = rng.choice([0, most, spread(rng, 500, 20_000)])
    options = images.options.updated({"min_pixels": least, "max_pixels": most})

    def rows(size):
        return images.layout(size, options, Budget()).num_rows

    (dummy,) = images.dummy(Limit(width=width, height=height), options)
    sides = ((w, h) for w in range(1, width + 1) for h in range(1, height + 1) if max(w, h) <= 200 * min(w, h))
    assert dummy.width <= width and dummy.height <= height
    assert rows(dummy) == max(rows(ImageSize(width=w, height=h)) for w, h in sides)


@pytest.mark.parametrize("seed", range(20))
def test_no_video_costs_more_than_the_dummy(videos, seed):
    rng = random.Random(seed)
    options = videos.options.updated({"min_pixels": spread(rng, 1, 10**5), "max_pixels": spread(rng, 784, 10**6)})
    limit = Limit(width=rng.choice([None, spread(rng, 1, 3000)]), num_frames=spread(rng, 1, 40))
    (dummy,) = videos.dummy(limit, options)
    worst = videos.layout(dummy, options, Budget())
    budget = Budget(max_rows=worst.num_rows, max_piece_cost=max(worst.piece_costs))
    assert dummy.width <= (limit.width or math.inf) and dummy.num_frames == limit.num_frames
    for _ in range(300):
        width = spread(rng, 1, limit.width or 20_000)
        height = spread(rng, math.ceil(width / 200), 200 * width - 1)
        size = VideoSize(width=width, height=height, num_frames=rng.randint(1, limit.num_frames))
        assert budget.allows(videos.layout(size, options, Budget()))


@pytest.mark.parametrize("seed", range(40))
def test_a_layout_meets_its_budget_and_says_so(images, videos, seed):
    rng = random.Random(seed)
    width, height, count = spread(rng, 4, 600), spread(rng, 4, 600), spread(rng, 1, 12)
    budget = Budget(max_rows=rng.choice([None, spread(rng, 1, 60)]), max_piece_cost=rng.choice([None, 4, 90]))
    video = Video(np.zeros((count, height, width, 3), np.uint8))
    for modality, item in ((images, PIL.Image.new("RGB", (width, height))), (videos, video)):
        wanted, layout = (modality.layout(size_of(item), modality.options, given) for given in (Budget(), budget))
        assert budget.allows(layout)
        assert layout == wanted if budget.allows(wanted) else layout.warnings
        patches = [piece.values.shape[-2:].numel() // 14**2 for piece in modality.preprocess(item, layout)]
        assert patches == list(layout.piece_costs) and sum(patches) == 4 * layout.num_rows


def test_a_thinned_video_keeps_frames_from_its_start_to_its_end(videos):
    video = Video(np.arange(16, dtype=np.uint8).reshape(-1, 1, 1, 1).repeat(3, axis=3))
    layout = videos.layout(size_of(video), videos.options, Budget(max_rows=8))
    reds = [value for piece in videos.preprocess(video, layout) for value in piece.values[:, 0, 0, 0].tolist()]
    assert [round(255 * (red * 0.26862954 + 0.48145466)) for red in reds] == [0, 5, 10, 15]
    assert layout.warnings == ("16 frames of 1x1 was thinned to 4 frames to fit the limits.",)
