"""Blocks that plugins build their encoders from. They run on every kernel back end, and adapters apply to them."""

from omnizoo.layers.activations import activation_named
from omnizoo.layers.audio import AudioTower, AudioTowerSpec
from omnizoo.layers.linear import Linear, StackedLinear
from omnizoo.layers.norms import LayerNorm, RMSNorm
from omnizoo.layers.rotary_tower import RotaryTower, RotaryTowerSpec
from omnizoo.layers.spectrogram import LogMel
from omnizoo.layers.transformer import MLP, Block, BlockNames, BlockSpec, separate_windows
from omnizoo.layers.vision import CLIP_MEAN, CLIP_NAMES, CLIP_STD, TowerNames, TowerSpec, VisionTower, normalize_pixels
from omnizoo.layers.weights import Weights

__all__ = [
    "CLIP_MEAN",
    "CLIP_NAMES",
    "CLIP_STD",
    "MLP",
    "AudioTower",
    "AudioTowerSpec",
    "Block",
    "BlockNames",
    "BlockSpec",
    "LayerNorm",
    "Linear",
    "LogMel",
    "RMSNorm",
    "RotaryTower",
    "RotaryTowerSpec",
    "StackedLinear",
    "TowerNames",
    "TowerSpec",
    "VisionTower",
    "Weights",
    "activation_named",
    "normalize_pixels",
    "separate_windows",
]
