"""What the contract offers so that no plugin has to write it."""

import pytest

from omnizoo.model.loading.store import canonical_name
from omnizoo.plugin import (
    Budget,
    CheckpointError,
    DecoderNames,
    ImageSize,
    Layout,
    finest_layout,
    require_values,
    usual_aliases,
)

LAYOUTS = [Layout(num_rows=rows, piece_costs=(4 * rows,), warnings=("Cropped.",)) for rows in (64, 16, 4)]
SIZE = ImageSize(width=640, height=480)
# The decoder's body, its head, a tower and a projector, as releases of transformers have named them.
SPELLINGS = [
    ("language_model.model", "language_model.lm_head", "vision_tower.vision_model", "projector"),
    ("model.language_model", "lm_head", "model.vision_tower.vision_model", "model.projector"),
    ("model.language_model", "lm_head", "model.vision_tower", "model.projector"),
    ("model", "lm_head", "vision_tower", "projector"),
]


def test_another_value_is_refused_by_name_and_an_absent_one_is_not():
    require_values({"place": "middle"}, "vision_config", place="middle", do_pad=False)
    with pytest.raises(CheckpointError, match="do_pad is True in vision_config, and only False is supported"):
        require_values({"do_pad": True}, "vision_config", do_pad=False)


@pytest.mark.parametrize("ours", SPELLINGS)
def test_every_usual_spelling_leads_to_the_plugins(ours):
    def tensors(body, head, tower, projector):
        decoder = [f"{body}.{name}.weight" for name in ("embed_tokens", "layers.0.mlp.up_proj", "norm")]
        return [*decoder, f"{head}.weight", f"{tower}.encoder.layers.0.bias", f"{projector}.weight", "model.other"]

    aliases = usual_aliases(DecoderNames.under(ours[0], head=ours[1]), *ours[2:])
    for stored in SPELLINGS:
        assert [canonical_name(name, aliases) for name in tensors(*stored)] == tensors(*ours)


@pytest.mark.parametrize(
    ("budget", "rows"), [(Budget(max_rows=63), 16), (Budget(max_piece_cost=63), 4), (Budget(max_rows=1), 4)]
)
def test_a_coarser_layout_says_so(budget, rows):
    layout = finest_layout(SIZE, budget, LAYOUTS)
    assert layout.num_rows == rows
    assert layout.warnings == ("Cropped.", f"640x480 was scaled down from 64 to {rows} tokens to fit the limits.")


def test_the_finest_layout_is_left_as_it_is_and_no_other_is_made():
    layouts = iter(LAYOUTS)
    assert finest_layout(SIZE, Budget(max_rows=64), layouts) is LAYOUTS[0]
    assert list(layouts) == LAYOUTS[1:]
