"""The plugin contract. A plugin imports this and `omnizoo.layers`, and nothing else of the core."""

from PIL.Image import Image

from omnizoo.blocks.attention import Attention
from omnizoo.blocks.branch import Norm
from omnizoo.blocks.delta_net import GatedDeltaNet
from omnizoo.blocks.experts import Experts
from omnizoo.blocks.mlp import GatedMLP
from omnizoo.checkpoint import Checkpoint
from omnizoo.fields import option
from omnizoo.kernels import PAGE_SIZE, Activation, Kernels, Matrix, PagedBatch, Quantization, Rotation, Window
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.media.frame_selection import Clip, FrameChoice, FrameUse, SampledSize, thin_frames
from omnizoo.plugin.decoder import DecoderNames, DecoderSpec
from omnizoo.plugin.decoder_module import DecoderModule, DecoderStep
from omnizoo.plugin.discovery import register_plugin
from omnizoo.plugin.embeddings import embedding_rows, embedding_sizes
from omnizoo.plugin.family import Family
from omnizoo.plugin.grids.images import GridImages
from omnizoo.plugin.grids.videos import GridVideos
from omnizoo.plugin.hooks import KernelRequest, PluginInfo, hookimpl
from omnizoo.plugin.modality import (
    AnyModality,
    AudioModality,
    Budget,
    Embedded,
    Encoder,
    Features,
    ImageModality,
    Layout,
    Limit,
    Piece,
    Rows,
    VideoModality,
)
from omnizoo.plugin.options import Options
from omnizoo.plugin.prompt_format import SPLIT, PromptFormat
from omnizoo.plugin.reasoning_format import ReasoningFormat
from omnizoo.plugin.request import Item, Message, Request
from omnizoo.plugin.resizing import smart_resize
from omnizoo.plugin.rotary import Rotary
from omnizoo.plugin.session_format import SessionFormat, SessionState
from omnizoo.plugin.speaker import Speaker, Speech
from omnizoo.plugin.tool_format import TaggedParameters, ToolFormat
from omnizoo.types import Audio, AudioSize, CheckpointError, ImageSize, InputError, Video, VideoSize

__all__ = [
    "PAGE_SIZE",
    "SPLIT",
    "Activation",
    "AnyModality",
    "Attention",
    "Audio",
    "AudioModality",
    "AudioSize",
    "Budget",
    "Checkpoint",
    "CheckpointError",
    "Clip",
    "DecoderModule",
    "DecoderNames",
    "DecoderSpec",
    "DecoderStep",
    "Embedded",
    "Encoder",
    "Experts",
    "Family",
    "Features",
    "FrameChoice",
    "FrameUse",
    "GatedDeltaNet",
    "GatedMLP",
    "GridImages",
    "GridVideos",
    "Image",
    "ImageModality",
    "ImageSize",
    "InputError",
    "Item",
    "KernelRequest",
    "Kernels",
    "Layout",
    "Limit",
    "Matrix",
    "Message",
    "Norm",
    "Options",
    "PagedBatch",
    "Piece",
    "PluginInfo",
    "PromptFormat",
    "Quantization",
    "ReasoningFormat",
    "ReferenceKernels",
    "Request",
    "Rotary",
    "Rotation",
    "Rows",
    "SampledSize",
    "SessionFormat",
    "SessionState",
    "Speaker",
    "Speech",
    "TaggedParameters",
    "ToolFormat",
    "Video",
    "VideoModality",
    "VideoSize",
    "Window",
    "embedding_rows",
    "embedding_sizes",
    "hookimpl",
    "option",
    "register_plugin",
    "smart_resize",
    "thin_frames",
]
