import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize as transformers_resize

from omnizoo.plugin import InputError, smart_resize, thin_frames

BOUNDS = {"factor": 28, "min_pixels": 3136, "max_pixels": 1003520}


@pytest.mark.parametrize("size", [(30, 41), (42, 70), (480, 640), (4000, 3000), (28, 5600)])
def test_smart_resize_is_transformers(size):
    assert smart_resize(*size, **BOUNDS) == transformers_resize(*size, **BOUNDS)


def test_frames_share_the_area():
    assert smart_resize(1120, 1120, factor=28, min_pixels=0, max_pixels=1120**2, num_frames=4) == (560, 560)


def test_a_thin_picture_is_refused():
    with pytest.raises(InputError, match="201x1 has an aspect ratio above 200"):
        smart_resize(1, 201, **BOUNDS)


@pytest.mark.parametrize(
    ("num_frames", "count", "indices"), [(10, 4, [0, 3, 6, 9]), (6, 3, [0, 2, 5]), (9, 1, [0]), (3, 4, [0, 1, 2, 2])]
)
def test_thin_frames(num_frames, count, indices):
    assert thin_frames(num_frames, count) == indices
