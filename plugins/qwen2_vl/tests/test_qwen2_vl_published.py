"""The published configs build, without any tensors, to the published sizes."""

import math
from pathlib import Path

import pytest

from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.plugin.discovery import Plugins

PACKS = Path(__file__).parents[3] / "../shared/conformance"


@pytest.mark.parametrize("tower_defaults", [False, True])
@pytest.mark.parametrize(
    ("folder", "parameters", "full_layers"),
    [
        ("qwen2-vl/published", 2_208_985_600, range(32)),
        ("qwen2-vl/published/Qwen2-VL-7B-Instruct", 8_291_375_616, range(32)),
        ("qwen2.5-vl/published", 3_754_622_976, [7, 15, 23, 31]),
    ],
)
def test_published_config(folder, parameters, full_layers, tower_defaults):
    if not (PACKS / folder).is_dir():
        pytest.skip("The published configs are not here.")
    checkpoint = Checkpoint(open_files(str(PACKS / folder), "config.json"), needs_weights=False)
    if tower_defaults:
        checkpoint.config["vision_config"] = {}
    family = Plugins().family(checkpoint)
    assert sum(map(math.prod, Blueprint(family, checkpoint, dummy=True).shapes.values())) == parameters
    assert family.modalities[0].vision.windowed_layers == set(range(32)).difference(full_layers)
