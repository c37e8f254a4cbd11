"""Token counts, the option, budgets, worst cases, pixels and the published sizes."""

import json
import math
import random
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from einops import rearrange

from conformance import pack
from conformance.families import modality_of, size_of
from omnizoo import InputError
from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.plugin import Budget, ImageSize, Limit
from omnizoo.plugin.discovery import Plugins

PACKS = ("phi3-vision", "phi3.5-vision")
PUBLISHED = Path(__file__).parents[4] / "shared/conformance"


@cache
def engine(name):
    return pack(name).llm()


@pytest.fixture(scope="module")
def images():
    return modality_of(pack("phi3-vision").model, "image")


def image_tokens(llm, width, height, options):
    prompt = {"prompt": "<|image_1|>", "multi_modal_data": {"image": PIL.Image.new("1", (width, height))}}
    return llm.count_tokens(prompt, mm_processor_kwargs=options) - 2


@pytest.mark.parametrize(("name", "entry"), [(n, e) for n in PACKS for e in pack(n).json("expanded-sizes.json")])
def test_expanded_size(name, entry):
    arguments = (engine(name), entry["width"], entry["height"], entry["mm_processor_kwargs"])
    if "error" in entry:
        no_crops = entry["mm_processor_kwargs"] == {"num_crops": 0}  # refused before there is a size to refuse
        with pytest.raises(InputError, match="num_crops must be at least 1" if no_crops else entry["error"]):
            image_tokens(*arguments)
    else:
        assert image_tokens(*arguments) == entry["tokens"]


def test_a_requests_num_crops_wins_over_the_engines():
    llm = pack("phi3-vision").llm(mm_processor_kwargs={"num_crops": 1})
    assert [image_tokens(llm, 224, 224, options) for options in (None, {"num_crops": 4})] == [313, 757]


@pytest.mark.parametrize("num_crops", [0, 1025, 2.5, "4"])
def test_a_bad_num_crops_is_refused(num_crops):
    with pytest.raises(InputError, match="num_crops"):
        image_tokens(engine("phi3-vision"), 224, 224, {"num_crops": num_crops})


@pytest.mark.parametrize(
    ("size", "max_rows", "rows"),
    [((224, 224), 2509, 2509), ((224, 224), 2508, 1489), ((224, 224), 800, 757), ((5376, 1), 400, 313)],
)
def test_a_budget_is_met_with_fewer_crops_and_a_warning(images, size, max_rows, rows):
    picture = PIL.Image.new("RGB", size)
    layout = images.layout(size_of(picture), images.options, Budget(max_rows=max_rows))
    assert layout.num_rows == rows
    assert bool(layout.warnings) == (rows < max_rows)
    assert len(list(images.preprocess(picture, layout))) == len(layout.piece_costs)


@pytest.mark.parametrize(("num_crops", "rows"), [(1, 313), (4, 781), (16, 2653)])
def test_the_dummy_follows_num_crops(images, num_crops, rows):
    options = images.options.updated({"num_crops": num_crops})
    assert [images.layout(size, options, Budget()).num_rows for size in images.dummy(Limit(), options)] == [rows]


def test_the_dummy_is_the_costliest_size_within_a_limit(images):
    rng = random.Random(0)
    for _ in range(150):
        options = images.options.updated({"num_crops": rng.randint(1, 40)})
        limit = Limit(width=rng.randint(1, 40), height=rng.randint(1, 20))
        sizes = [ImageSize(width=w + 1, height=h + 1) for w in range(limit.width) for h in range(limit.height)]
        rows = {size: images.layout(size, options, Budget()).num_rows for size in sizes}
        (dummy,) = images.dummy(limit, options)
        assert rows[dummy] == max(rows.values()), (limit, options)


@pytest.mark.parametrize("size", [(50, 40), (30, 100), (300, 41)])
def test_the_overview_is_pytorchs_bicubic_of_the_crops(images, size):
    picture = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    layout = images.layout(size_of(picture), images.options, Budget())
    overview, *crops = (piece.values for piece in images.preprocess(picture, layout))
    canvas = rearrange(crops, "(down across) c h w -> 1 c (down h) (across w)", down=layout.down)
    torch.testing.assert_close(overview, torch.nn.functional.interpolate(canvas, (336, 336), mode="bicubic")[0])


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published config files")
@pytest.mark.parametrize("name", PACKS)
def test_the_published_config_asks_for_the_published_tensors(name):
    checkpoint = Checkpoint(open_files(str(PUBLISHED / name / "published"), "config.json"), needs_weights=False)
    family = Plugins().family(checkpoint)
    shapes = Blueprint(family, checkpoint, dummy=True).shapes
    index = json.loads((PUBLISHED / "phi3-vision/published/model.safetensors.index.json").read_text())
    assert shapes.keys() == {n for n in index["weight_map"] if not any(fnmatch(n, p) for p in family.unused_tensors)}
    # Stored but never run: one more layer of the tower, and its final norm.
    layer = sum(math.prod(shape) for tensor, shape in shapes.items() if "encoder.layers.0." in tensor)
    assert sum(map(math.prod, shapes.values())) + layer + 2 * 1024 == index["metadata"]["total_size"] // 2
