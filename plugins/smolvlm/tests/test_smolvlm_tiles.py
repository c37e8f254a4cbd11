"""Tokens and pixels against transformers' Pillow processor; options, budgets and worst cases."""

import math
import random

import numpy as np
import PIL.Image
import pytest
import torch

from conformance import pack
from conformance.families import prompt_builder, size_of
from omnizoo.plugin import Budget, CheckpointError, ImageSize, InputError, Limit
from omnizoo.prompt.inputs import read_prompt
from omnizoo_smolvlm.encoder import TileSpec
from omnizoo_smolvlm.images import TiledImages

PACK = pack("smolvlm-256m")


def tiled(side=512, patch=16, **processor):
    config = {"vision_config": {"image_size": side, "patch_size": patch}, "scale_factor": 4}
    return TiledImages(TileSpec.from_config(config, 576), {"size": {"longest_edge": 4 * side}} | processor, None)


def spread(rng, low, high):
    """An integer that is as likely to be small as large."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def noise(width, height):
    return PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.fixture(scope="module")
def pillow_processor():
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    return Idefics3ImageProcessorPil


@pytest.mark.parametrize("seed", range(150))
def test_pixels_are_transformers(pillow_processor, seed):
    rng = random.Random(seed)
    side = rng.choice([32, 56])
    picture = noise(*rng.choice([[spread(rng, 1, 400)] * 2, *[[spread(rng, 1, 400), spread(rng, 1, 400)]] * 4]))
    edge = rng.choice([side * rng.randint(1, 5) + rng.randint(-1, 1), spread(rng, 2, 300)])
    options = {"size": {"longest_edge": edge}, "do_image_splitting": rng.random() < 0.8}
    theirs = pillow_processor(max_image_size={"longest_edge": side}, **options)
    wanted = theirs([picture], return_tensors="pt", return_row_col_info=True, input_data_format="channels_last")
    modality = tiled(side, 2)
    layout = modality.layout(size_of(picture), modality.options.updated(options), Budget())
    assert (layout.down, layout.across) == (max(wanted["rows"][0][0], 1), max(wanted["cols"][0][0], 1))
    got = torch.stack([piece.values for piece in modality.preprocess(picture, layout)])
    torch.testing.assert_close(got, wanted["pixel_values"][0], rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def real(pillow_processor):
    """transformers' processor, and our prompt builder, for the published model."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(PACK.model)
    theirs = transformers.Idefics3Processor(pillow_processor.from_pretrained(PACK.model), tokenizer, image_seq_len=64)
    return theirs, prompt_builder(PACK.model)


@pytest.mark.parametrize(
    ("width", "height", "options"),
    [
        (640, 480, {}),
        (5, 5, {"size": {"longest_edge": 512}}),
        (33, 33, {"size": {"longest_edge": 513}}),
        (1025, 512, {"size": {"longest_edge": 1025}}),
        (7, 3000, {}),
        (300, 200, {"do_image_splitting": False}),
        (900, 100, {"size": {"longest_edge": 3584}}),  # the tokenizer has no token for a seventh column
        (100, 900, {"size": {"longest_edge": 5000}}),
    ],
)
def test_published_prompt_ids_and_pixels_are_transformers(real, width, height, options):
    theirs, builder = real
    text, picture = "User: Look.\n<image>\n\nWhat is it?<end_of_utterance>\nAssistant:", noise(width, height)
    wanted = theirs(text=text, images=[picture], return_tensors="pt", **options)
    prompt = builder.build(read_prompt({"prompt": text, "multi_modal_data": {"image": picture}}, options))
    assert prompt.token_ids == wanted["input_ids"][0].tolist()
    item = prompt.spans[0].item
    got = torch.stack([piece.values for piece in item.modality.preprocess(picture, item.layout)])
    torch.testing.assert_close(got, wanted["pixel_values"][0], rtol=0, atol=1e-6)


def test_a_size_above_the_cap_is_lowered_with_a_warning():
    modality = tiled(size=5000)
    layout = modality.layout(ImageSize(width=10, height=10), modality.options, Budget())
    assert (layout.down, layout.across) == (8, 8)
    assert layout.warnings == ("size was lowered from 5000 to its cap of 4096.",)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": {"shortest_edge": 512}}, "longest_edge"),
        ({"size": {"longest_edge": 512, "height": 512}}, "longest_edge"),
        ({"size": {"longest_edge": 0}}, "at least 1"),
        ({"do_image_splitting": "no"}, "true or false"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        tiled().options.updated(options)


def test_max_image_size_is_taken_at_the_towers_own_side_only():
    modality, size = tiled(384, 16), ImageSize(width=640, height=480)
    own, other = (modality.options.updated({"max_image_size": {"longest_edge": side}}) for side in (384, 768))
    assert modality.layout(size, own, Budget()) == modality.layout(size, modality.options, Budget())
    with pytest.raises(InputError, match=r"only tiles of 384 pixels.*lower size"):
        modality.layout(size, other, Budget())


@pytest.mark.parametrize("setting", [{"do_resize": False}, {"max_image_size": {"longest_edge": 384}}])
def test_a_checkpoints_settings_that_cannot_be_honoured_are_refused(setting):
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        tiled(**setting)


@pytest.mark.parametrize("seed", range(40))
def test_no_picture_within_the_limit_costs_more_than_the_dummy(seed):
    rng = random.Random(seed)
    side, patch = rng.choice([(512, 16), (384, 16), (364, 13)])
    edge = rng.choice([spread(rng, 1, 6000), side * rng.randint(1, 12) + rng.randint(-1, 1)])
    modality = tiled(side, patch, size=edge, do_image_splitting=rng.random() < 0.9)
    limit = Limit(width=rng.choice([None, spread(rng, 1, 5000)]), height=rng.choice([None, spread(rng, 1, 5000)]))
    max_width, max_height = limit.width or 20_000, limit.height or 20_000
    (dummy,) = modality.dummy(limit, modality.options)
    worst = modality.layout(dummy, modality.options, Budget())
    assert dummy.width <= max_width and dummy.height <= max_height
    for _ in range(200):
        width = spread(rng, 1, max_width)
        height = rng.choice([spread(rng, 1, max_height), min(width + 1, max_height)])
        layout = modality.layout(ImageSize(width=width, height=height), modality.options, Budget())
        assert layout.num_rows <= worst.num_rows and max(layout.piece_costs) <= max(worst.piece_costs)


@pytest.mark.parametrize(
    ("max_rows", "grid"), [(13 * 64, (3, 4)), (13 * 64 - 1, (3, 3)), (9 * 64, (2, 2)), (5 * 64 - 1, (1, 1))]
)
def test_a_layout_meets_its_budget_with_fewer_tiles_and_says_so(max_rows, grid):
    modality, picture = tiled(64, 2), noise(640, 480)
    layout = modality.layout(size_of(picture), modality.options, Budget(max_rows=max_rows))
    assert (layout.down, layout.across) == grid
    assert len(list(modality.preprocess(picture, layout))) == layout.num_rows // 64 == len(layout.piece_costs)
    warning = f"640x480 was scaled down from 832 to {layout.num_rows} tokens to fit the limits."
    assert layout.warnings == (() if grid == (3, 4) else (warning,))
