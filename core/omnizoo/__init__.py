"""An inference engine for language models that see and hear. Names are imported when first used."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnizoo.async_llm import AsyncLLM as AsyncLLM
    from omnizoo.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from omnizoo.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from omnizoo.engine_args import EngineArgs as EngineArgs
    from omnizoo.llm import LLM as LLM
    from omnizoo.outputs import Abilities as Abilities
    from omnizoo.outputs import CompletionOutput as CompletionOutput
    from omnizoo.outputs import Logprob as Logprob
    from omnizoo.outputs import LoRARequest as LoRARequest
    from omnizoo.outputs import PromptItem as PromptItem
    from omnizoo.outputs import RequestOutput as RequestOutput
    from omnizoo.outputs import Segment as Segment
    from omnizoo.outputs import ToolCall as ToolCall
    from omnizoo.outputs import Transcription as Transcription
    from omnizoo.prompt.inputs import TextPrompt as TextPrompt
    from omnizoo.prompt.inputs import TokensPrompt as TokensPrompt
    from omnizoo.sampling_params import GuidedDecodingParams as GuidedDecodingParams
    from omnizoo.sampling_params import RepetitionDetectionParams as RepetitionDetectionParams
    from omnizoo.sampling_params import RequestOutputKind as RequestOutputKind
    from omnizoo.sampling_params import SamplingParams as SamplingParams
    from omnizoo.sampling_params import StructuredOutputsParams as StructuredOutputsParams
    from omnizoo.types import CheckpointError as CheckpointError
    from omnizoo.types import EngineError as EngineError
    from omnizoo.types import InputError as InputError

_EXPORTS = {
    "async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "llm": ("LLM",),
    "outputs": (
        *("CompletionOutput", "Logprob", "LoRARequest", "PromptItem", "RequestOutput", "ToolCall"),
        *("Abilities", "Segment", "Transcription"),
    ),
    "prompt.inputs": ("TextPrompt", "TokensPrompt"),
    "sampling_params": (
        *("GuidedDecodingParams", "RepetitionDetectionParams", "RequestOutputKind"),
        *("SamplingParams", "StructuredOutputsParams"),
    ),
    "types": ("CheckpointError", "EngineError", "InputError"),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("omnizoo")
    if name == "media":
        return import_module("omnizoo.media")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'omnizoo' has no attribute {name!r}")
    # PyTorch makes many objects and no garbage as it loads, and the collector would visit them again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        globals()[name] = getattr(import_module(f"omnizoo.{_MODULE_OF[name]}"), name)
    finally:
        if was_collecting:
            if not gc.get_freeze_count():  # straight to the oldest generation, without a visit in each younger one
                gc.freeze()
                gc.unfreeze()
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
