"""LLaVA-1.5: the middle square of a picture through CLIP and a small MLP, into a Llama decoder."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from PIL.Image import Resampling
from torch import Tensor

from omnizoo import layers, plugin

# A saved config leaves out every key that has its default: Llama-7B's, and CLIP ViT-B/32's.
TEXT = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
TEXT |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048}
VISION = {"model_type": "clip_vision_model", "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
VISION |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 32}


def tower_spec(vision: Mapping[str, Any], feature_layer: Any) -> layers.TowerSpec:
    states = vision["num_hidden_layers"] + 1  # the embeddings, then each layer's output
    if feature_layer not in range(-states, states):
        raise plugin.CheckpointError(f"vision_feature_layer must be one layer of the tower, not {feature_layer!r}.")
    block = layers.BlockSpec(
        width=vision["hidden_size"],
        num_heads=vision["num_attention_heads"],
        mlp_width=vision["intermediate_size"],
        activation=layers.activation_named(vision.get("hidden_act", "quick_gelu")),
        eps=vision.get("layer_norm_eps", 1e-5),
    )
    return layers.TowerSpec(
        block=block,
        num_layers=feature_layer % states,
        patch_size=vision["patch_size"],
        num_positions=(vision["image_size"] // vision["patch_size"]) ** 2 + 1,
        patch_bias=False,
        names=layers.CLIP_NAMES,
    )


class Encoder(plugin.Encoder):
    def __init__(self, tower: layers.TowerSpec, width: int, activation: plugin.Activation, weights: layers.Weights):
        self.tower = layers.VisionTower(weights / "vision_tower", tower)
        widths = (tower.block.width, width, width)
        self.projector = layers.MLP(weights / "multi_modal_projector", ["linear_1"], "linear_2", widths, activation)

    def encode(self, pieces: Sequence[plugin.Piece]) -> list[Tensor]:
        return [self.projector(patches) for patches in self.tower([piece.values for piece in pieces])]


class Images(plugin.ImageModality[plugin.Options, plugin.Layout]):
    placeholder = "<image>"
    options = plugin.Options()

    def __init__(self, side: int, tower: layers.TowerSpec, processor: Mapping[str, Any]) -> None:
        require = partial(plugin.require_values, processor, "the image processor")
        require(size={"shortest_edge": side}, crop_size={"height": side, "width": side}, do_pad=False)
        require(do_resize=True, do_center_crop=True, do_rescale=True, do_normalize=True)
        self.side, self.num_patches = side, tower.num_positions - 1
        self.resample = Resampling(processor.get("resample", Resampling.BICUBIC))
        self.mean, self.std = processor.get("image_mean", layers.CLIP_MEAN), processor.get("image_std", layers.CLIP_STD)

    def layout(self, size: plugin.ImageSize, options: plugin.Options, budget: plugin.Budget) -> plugin.Layout:
        if max(size.width, size.height) > 200 * min(size.width, size.height):  # enlarged, it could fill the memory
            raise plugin.InputError(f"{size} is over 200 times as long as it is wide. Crop it.")
        return plugin.Layout(num_rows=self.num_patches, piece_costs=(self.num_patches + 1,))

    def replace(self, layout: plugin.Layout, index: int) -> list[plugin.Rows]:
        return [plugin.Rows(count=layout.num_rows, token="<image>")]

    def preprocess(self, item: plugin.Image, layout: plugin.Layout) -> Iterator[plugin.Piece]:
        width, height = (self.side * length // min(item.size) for length in item.size)
        left, top = (width - self.side) // 2, (height - self.side) // 2
        square = item.resize((width, height), self.resample).crop((left, top, left + self.side, top + self.side))
        yield plugin.Piece(values=layers.normalize_pixels(square, self.mean, self.std))

    def dummy(self, limit: plugin.Limit, options: plugin.Options) -> list[plugin.ImageSize]:
        side = min(limit.width or self.side, limit.height or self.side)  # every picture costs the same
        return [plugin.ImageSize(width=side, height=side)]


@plugin.hookimpl
def omnizoo_plugin() -> plugin.PluginInfo:
    return plugin.PluginInfo(contract=(1, 1), models=("LLaVA-1.5",))


@plugin.hookimpl
def omnizoo_family(checkpoint: plugin.Checkpoint) -> plugin.Family | None:
    if checkpoint.model_type != "llava":
        return None
    config = checkpoint.config
    text, vision = TEXT | config["text_config"], VISION | config["vision_config"]
    plugin.require_values(text, "text_config", model_type="llama")
    plugin.require_values(vision, "vision_config", model_type="clip_vision_model")
    plugin.require_values(config, "config.json", vision_feature_select_strategy="default")
    plugin.require_values(config, "config.json", multimodal_projector_bias=True)
    names = plugin.DecoderNames.under("language_model.model", head="language_model.lm_head")
    decoder = plugin.DecoderSpec.from_config(text, names=names)
    tower = tower_spec(vision, config.get("vision_feature_layer", -2))
    images = Images(vision["image_size"], tower, checkpoint.processor_config("image_processor"))
    activation = layers.activation_named(config.get("projector_hidden_act", "gelu"))
    images.encoder = partial(Encoder, tower, decoder.hidden_size, activation)
    skipped = [f"encoder.layers.{index}" for index in range(tower.num_layers, vision["num_hidden_layers"])]
    return plugin.Family(
        name="LLaVA-1.5",
        decoder=decoder,
        modalities=[images],
        prompt_format=plugin.PromptFormat(checkpoint),
        aliases=plugin.usual_aliases(names, "vision_tower", "multi_modal_projector"),
        unused_tensors=tuple(f"vision_tower.{module}.*" for module in ("post_layernorm", *skipped)),
    )
