"""Equal tiles of one picture are encoded once, and nothing else changes."""

from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch

from conformance import pack
from omnizoo.engine import encoding, preparation


def half_blank():
    pixels = np.full((1024, 1024, 3), 255, np.uint8)
    pixels[:200, :200] = np.random.default_rng(0).integers(0, 256, (200, 200, 3))
    return PIL.Image.fromarray(pixels)


def encoded(family, image):
    with family.llm() as llm, mock.patch.object(encoding, "encode_pieces", wraps=encoding.encode_pieces) as encode:
        rows = llm.encode({"image": image})["image"]["image_embeds"][0]
    return rows, sum(len(call.args[1]) for call in encode.call_args_list)


@pytest.mark.parametrize("name", ["phi3.5-vision", "minicpm-v-2.6"])
def test_blank_tiles_are_encoded_once(name):
    rows, count = encoded(pack(name), half_blank())
    with mock.patch.object(preparation, "_content_key", return_value=None):
        wanted, all_pieces = encoded(pack(name), half_blank())
    assert count < all_pieces
    assert torch.equal(rows, wanted)
