"""Which towers a checkpoint has, and what its tensors may be called."""

from functools import partial

from omnizoo.plugin import AnyModality, Checkpoint, Family, TranscriptionPrompts, usual_aliases
from omnizoo_gemma.common import text_config
from omnizoo_gemma.v4 import conformer, vision
from omnizoo_gemma.v4.chat import ChannelFormat
from omnizoo_gemma.v4.decoder import BODY, DEFAULTS, dead_tensors, decoder_spec
from omnizoo_gemma.v4.gguf import gguf_mapping
from omnizoo_gemma.v4.images import Images
from omnizoo_gemma.v4.sounds import Sounds
from omnizoo_gemma.v4.videos import Videos

_PER_LAYER = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
_TRANSCRIPTION = TranscriptionPrompts(
    transcribe="Transcribe the following speech segment in its original language. Give only the transcription.",
    transcribe_language="Transcribe the following speech segment in {language}. Give only the transcription.",
    translate="Translate the following speech segment from {language} into English. Give only the translation.",
    audio_first=False,
)


def gemma4(checkpoint: Checkpoint) -> Family:
    text = text_config(checkpoint, DEFAULTS)
    decoder = decoder_spec(text)
    config, modalities = checkpoint.config, list[AnyModality]()
    if config.get("vision_config") is not None:
        tower = vision.VisionSpec.from_config(config["vision_config"])
        encoder = partial(vision.VisionEncoder, tower, decoder.hidden_size)
        modalities += [kind(checkpoint, tower, encoder, sees_ahead=decoder.sees_ahead) for kind in (Images, Videos)]
    if config.get("audio_config") is not None:
        modalities.append(Sounds(checkpoint, decoder.hidden_size))
    aliases = usual_aliases(decoder.names, vision.TOWER, vision.EMBEDDER, conformer.TOWER, conformer.EMBEDDER)
    return Family(
        name="Gemma 4",
        decoder=decoder,
        modalities=modalities,
        prompt_format=ChannelFormat(checkpoint),
        stop_tokens=("<turn|>", "<|tool_response>"),
        aliases=aliases | {f"model.{name}.": f"{BODY}.{name}." for name in _PER_LAYER},
        unused_tensors=dead_tensors(decoder),
        transcription=_TRANSCRIPTION,
        gguf=gguf_mapping(decoder, text.get("moe_intermediate_size") or 0),
    )
