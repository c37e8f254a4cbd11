"""The plugin contract. A plugin imports this and `omnizoo.layers`, and nothing else of the core."""

from PIL.Image import Image

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import Cut, DecoderBlock, KeysAndValues, Recurrent, Step
from omnizoo.blocks.branch import Branch, Norm
from omnizoo.blocks.cross_attention import CrossAttention
from omnizoo.blocks.delta_net import GatedDeltaNet
from omnizoo.blocks.experts import Experts
from omnizoo.blocks.mlp import GatedMLP, PlainMLP
from omnizoo.blocks.module import ModuleState
from omnizoo.blocks.rotary import Rotary
from omnizoo.blocks.stacked_experts import StackedExperts
from omnizoo.checkpoint import Checkpoint
from omnizoo.checkpoint.gguf.mapping import GgufMapping, GgufTensor
from omnizoo.fields import option
from omnizoo.kernels import (
    PAGE_SIZE,
    Activation,
    AttentionRule,
    Cache,
    Kernels,
    Matrix,
    PagedBatch,
    Quantization,
    Rotation,
    Window,
)
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.media.frame_selection import Clip, FrameChoice, FrameUse, SampledSize, thin_frames
from omnizoo.outputs import Segment
from omnizoo.plugin.aliases import usual_aliases
from omnizoo.plugin.decoder import DecoderNames, DecoderSpec
from omnizoo.plugin.decoder_module import DecoderModule, DecoderStep
from omnizoo.plugin.discovery import register_plugin
from omnizoo.plugin.document_format import DocumentFormat
from omnizoo.plugin.drafting_head import DraftingHead
from omnizoo.plugin.embeddings import embedding_rows, embedding_sizes
from omnizoo.plugin.family import Family
from omnizoo.plugin.gguf import gguf_blocks, gguf_decoder, gguf_experts
from omnizoo.plugin.grids.images import GridImages
from omnizoo.plugin.grids.videos import GridVideos
from omnizoo.plugin.hooks import KernelRequest, PluginInfo, hookimpl
from omnizoo.plugin.logit_rule import LogitRule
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
from omnizoo.plugin.resizing import finest_layout, smart_resize
from omnizoo.plugin.session_format import SessionFormat, SessionState
from omnizoo.plugin.settings import require_values
from omnizoo.plugin.speaker import Speaker, Speech
from omnizoo.plugin.tool_format import QuotedParameters, TaggedParameters, ToolFormat
from omnizoo.plugin.transcriber import (
    Attempt,
    Passage,
    Recording,
    Transcriber,
    TranscriptionPrompts,
    TranscriptionTask,
)
from omnizoo.types import Audio, AudioSize, CheckpointError, ImageSize, InputError, Video, VideoSize

__all__ = [
    "PAGE_SIZE",
    "SPLIT",
    "Activation",
    "AnyModality",
    "Attempt",
    "Attention",
    "AttentionRule",
    "Audio",
    "AudioModality",
    "AudioSize",
    "Branch",
    "Budget",
    "Cache",
    "Checkpoint",
    "CheckpointError",
    "Clip",
    "CrossAttention",
    "Cut",
    "DecoderBlock",
    "DecoderModule",
    "DecoderNames",
    "DecoderSpec",
    "DecoderStep",
    "DocumentFormat",
    "DraftingHead",
    "Embedded",
    "Encoder",
    "Experts",
    "Family",
    "Features",
    "FrameChoice",
    "FrameUse",
    "GatedDeltaNet",
    "GatedMLP",
    "GgufMapping",
    "GgufTensor",
    "GridImages",
    "GridVideos",
    "Image",
    "ImageModality",
    "ImageSize",
    "InputError",
    "Item",
    "KernelRequest",
    "Kernels",
    "KeysAndValues",
    "Layout",
    "Limit",
    "LogitRule",
    "Matrix",
    "Message",
    "ModuleState",
    "Modules",
    "Norm",
    "Options",
    "PagedBatch",
    "Passage",
    "Piece",
    "PlainMLP",
    "PluginInfo",
    "PromptFormat",
    "Quantization",
    "QuotedParameters",
    "ReasoningFormat",
    "Recording",
    "Recurrent",
    "ReferenceKernels",
    "Request",
    "Rotary",
    "Rotation",
    "Rows",
    "SampledSize",
    "Segment",
    "SessionFormat",
    "SessionState",
    "Speaker",
    "Speech",
    "StackedExperts",
    "Step",
    "TaggedParameters",
    "ToolFormat",
    "Transcriber",
    "TranscriptionPrompts",
    "TranscriptionTask",
    "Video",
    "VideoModality",
    "VideoSize",
    "Window",
    "embedding_rows",
    "embedding_sizes",
    "finest_layout",
    "gguf_blocks",
    "gguf_decoder",
    "gguf_experts",
    "hookimpl",
    "option",
    "register_plugin",
    "require_values",
    "smart_resize",
    "thin_frames",
    "usual_aliases",
]
