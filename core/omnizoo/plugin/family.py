"""A model family: everything that a plugin says about one checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from omnizoo.checkpoint.gguf.mapping import GgufMapping
from omnizoo.layers import Weights
from omnizoo.plugin.decoder import DecoderSpec
from omnizoo.plugin.decoder_module import DecoderModule
from omnizoo.plugin.document_format import DocumentFormat
from omnizoo.plugin.drafting_head import DraftingHead
from omnizoo.plugin.logit_rule import LogitRule
from omnizoo.plugin.modality import AnyModality
from omnizoo.plugin.prompt_format import PromptFormat
from omnizoo.plugin.session_format import SessionFormat
from omnizoo.plugin.speaker import Speech
from omnizoo.plugin.transcriber import Transcriber, TranscriptionPrompts


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """Data only: making one loads no weights."""

    name: str
    decoder: DecoderSpec
    modalities: Sequence[AnyModality]
    prompt_format: PromptFormat
    stop_tokens: tuple[str, ...] = ()
    """Beyond those that the configs and the tokenizer's `eos_token` name."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other prefixes that checkpoints and adapters use for tensor names, each mapped to the one used here."""
    unused_tensors: tuple[str, ...] = ()
    """Glob patterns of tensors that may be stored but play no part. Any other unread tensor is an error."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The authors' `SamplingParams` fields, where generation_config.json does not have them right."""
    overflows_float16: bool = False
    """Its activations pass the range of that type, which is then refused where the device would compute in it."""
    runs_in_16_bits: bool = False
    """Whatever its files hold, so `dtype="auto"` may round it to the 16-bit type that is fastest. Provisional."""
    decoder_module: Callable[[Weights], DecoderModule] | None = None
    """Builds the layers and the head where `decoder` cannot describe them; that still gives the sizes. Provisional."""
    session_format: SessionFormat | None = None
    """How streamed input is written, where the chat format does not serve. Provisional."""
    speech: Speech | None = None
    """How answers are spoken. Provisional."""
    transcription: Transcriber | TranscriptionPrompts = field(default_factory=TranscriptionPrompts)
    """How it transcribes, if it hears. Provisional."""
    document_format: DocumentFormat | None = None
    """How it converts pages, if it was trained for that. Provisional."""
    logit_rule: LogitRule | None = None
    """Applies to every answer. Log-probabilities are reported as they were before it. Provisional."""
    gguf: GgufMapping | None = None
    """How llama.cpp's converter stores it. Without one, GGUF files are refused. Provisional."""
    drafting_head: DraftingHead | None = None
    """Used if the checkpoint has its `projection`. List its tensors in `unused_tensors`. Provisional."""
