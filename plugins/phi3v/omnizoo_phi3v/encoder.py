"""CLIP on each tile, the projector, and the order in which the decoder reads the result."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from omnizoo.layers import CLIP_NAMES, MLP, BlockSpec, TowerSpec, VisionTower, Weights
from omnizoo.plugin import Checkpoint, CheckpointError, Encoder, Features, Piece, require_values
from omnizoo_phi3v.geometry import CELLS, PATCH, TILE_TOKENS, CropLayout

PREFIX = "model.vision_embed_tokens"
_TOWER = f"{PREFIX}.img_processor.vision_model"
_HEAD_SIZE = 64
_PUBLISHED_DEPTH = 24
_ARRANGEMENT = {
    "use_hd_transform": True,
    "with_learnable_separator": True,
    "hd_transform_order": "sub_glb",
    "projection_cls": "mlp",
}


def read_tower(checkpoint: Checkpoint) -> tuple[TowerSpec, list[str]]:
    """The tower, and patterns for its tensors that never run. The config gives only its width."""
    arrangement, settings = checkpoint.config["embd_layer"], checkpoint.config["img_processor"]
    require_values(dict.fromkeys(_ARRANGEMENT) | arrangement, "embd_layer", **_ARRANGEMENT)  # none may be absent
    require_values(settings, "img_processor", type_feature="patch")
    width, blocks = settings["image_dim_out"], f"{_TOWER}.{CLIP_NAMES.blocks}"
    mlp_widths = {
        int(name.split(".")[-4]): shape[0]
        for name, shape in checkpoint.tensor_shapes.items()
        if name.startswith(blocks) and name.endswith(".mlp.fc1.weight")
    }
    depth = max(mlp_widths) + 1 if mlp_widths else _PUBLISHED_DEPTH
    # An index into the input of the first block and the outputs of all.
    if not -depth - 1 <= (index := settings.get("layer_idx", -2)) <= depth:
        raise CheckpointError(f"The config's layer_idx is {index}, but the vision tower has {depth} layers.")
    block = BlockSpec(
        width=width,
        num_heads=width // _HEAD_SIZE,
        mlp_width=mlp_widths.get(0, 4 * width),
        activation="quick_gelu",
        eps=1e-5,
    )
    tower = TowerSpec(
        block=block,
        num_layers=index % (depth + 1),
        patch_size=PATCH,
        num_positions=TILE_TOKENS,
        patch_bias=False,
        names=CLIP_NAMES,
    )
    skipped = [f"{blocks}.{layer}.*" for layer in range(tower.num_layers, depth)]
    return tower, [*skipped, f"{_TOWER}.post_layernorm.*", f"{_TOWER}.embeddings.position_ids"]


class TileEncoder(Encoder):
    def __init__(self, spec: TowerSpec, hidden_size: int, weights: Weights) -> None:
        own, width = weights / PREFIX, 4 * spec.block.width
        self.tower = VisionTower(weights / _TOWER, spec)
        self.projector = MLP(own / "img_projection", ["0"], "2", (width, hidden_size, hidden_size), "gelu")
        self.line_end = own.tensor("sub_GN", 1, 1, 1, width).flatten()
        self.divider = own.tensor("glb_GN", 1, 1, width).flatten()

    def encode(self, pieces: Sequence[Piece]) -> Sequence[Tensor]:
        patches = torch.stack(self.tower([piece.values for piece in pieces]))
        cells = rearrange(patches, "tile (h y w x) c -> (tile h w) (y x c)", h=CELLS, y=2, x=2)
        return self.projector(cells).chunk(len(pieces))

    def assemble(self, outputs: Sequence[Tensor], layout: CropLayout) -> Features:
        line_end, divider = self.projector(torch.stack([self.line_end, self.divider]))

        def lines(tiles: Sequence[Tensor], across: int) -> Tensor:
            grid = rearrange(list(tiles), "(down across) (h w) c -> (down h) (across w) c", across=across, h=CELLS)
            return torch.cat([grid, line_end.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)

        overview, *crops = outputs
        return Features(rows=torch.cat([lines(crops, layout.across), divider[None], lines([overview], 1)]))
