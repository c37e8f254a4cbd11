"""What a model saw of each item, and what `"detail": "low"` makes of a picture."""

import PIL.Image
import pytest

from conformance import pack
from omnizoo import SamplingParams

from .support import warnings_about_the_prompt

ONE_TOKEN = SamplingParams(max_tokens=1)


def items(llm, *parts):
    [output] = llm.chat([{"role": "user", "content": [*parts, "What?"]}], ONE_TOKEN)
    assert warnings_about_the_prompt(output) == []
    return output.items


def blank(width, height, **options):
    return {"type": "image", "image": PIL.Image.new("RGB", (width, height), "gray"), **options}


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
def test_qwens_sizes_are_those_of_its_processor(name):
    import transformers

    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(pack(name).model)
    parts = [blank(333, 200), blank(90, 401)]
    grids = processor(images=[part["image"] for part in parts])["image_grid_thw"].tolist()
    side = processor.patch_size
    assert [
        (item.kind, item.index, item.tokens, item.width, item.height) for item in items(pack(name).llm(), *parts)
    ] == [
        ("image", index, rows * columns // 4, columns * side, rows * side)
        for index, (_, rows, columns) in enumerate(grids)
    ]


def test_low_detail_costs_no_more_than_a_picture_of_512_by_512(family, llm):
    if "image" not in llm._front.config.worst_cases:
        pytest.skip("It takes no pictures.")
    [square], [low] = items(llm, blank(512, 512)), items(llm, blank(2400, 1800, detail="low"))
    assert low.tokens <= square.tokens
    pixels = sorted([512 * 512, square.width * square.height])  # some families have one size for every picture
    assert 0.3 * pixels[0] < low.width * low.height <= 1.25 * pixels[1]
