"""MiniCPM-V and MiniCPM-o: pictures cut into slices, video as frames, and sound."""

from functools import partial

from omnizoo.plugin import (
    AnyModality,
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    Family,
    PluginInfo,
    TranscriptionPrompts,
    hookimpl,
)
from omnizoo_minicpm.audio import Sounds
from omnizoo_minicpm.omni.session import session_format
from omnizoo_minicpm.omni.speech import speech
from omnizoo_minicpm.pictures import Videos
from omnizoo_minicpm.resampler import VisionEncoder, VisionSpec
from omnizoo_minicpm.v4.family import NAME, family_of_v4
from omnizoo_minicpm.variants import VARIANTS, Variant, variant_of

# The authors keep these in their code, not in generation_config.json.
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 100, "repetition_penalty": 1.05}
_TRANSCRIPTION = TranscriptionPrompts(
    transcribe="Please listen to the audio carefully and transcribe the content.",
    transcribe_language="Please listen to the {language} audio carefully and transcribe the content.",
    audio_first=False,
)


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=(*(variant.name for variant in VARIANTS.values()), NAME))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    config = checkpoint.config
    if (variant := variant_of(config)) is None:
        return family_of_v4(checkpoint)
    names = DecoderNames.under("llm.model", head="llm.lm_head")
    modalities: list[AnyModality] = []
    unused = list(variant.unused_tensors)
    if config.get("init_vision", True):
        modalities += _pictures(checkpoint, variant)
    else:
        unused += ["vpm.*", "resampler.*"]
    if variant.audio and config.get("init_audio", True):
        modalities.append(Sounds(config))
    elif variant.audio:
        unused += ["apm.*", "audio_projection_layer.*"]
    generation = checkpoint.files.json("generation_config.json")
    return Family(
        name=variant.name,
        decoder=DecoderSpec.from_config(config, names=names, **variant.decoder(config)),
        modalities=modalities,
        prompt_format=variant.prompt_format(checkpoint),
        stop_tokens=variant.stop_tokens,
        unused_tensors=tuple(unused),
        sampling={} if generation.keys() & {"do_sample", *_SAMPLING} else _SAMPLING,
        session_format=session_format(checkpoint) if variant.audio else None,
        speech=speech(checkpoint) if variant.audio else None,
        transcription=_TRANSCRIPTION,
    )


def _pictures(checkpoint: Checkpoint, variant: Variant) -> list[AnyModality]:
    config = checkpoint.config
    # Each release moved the settings one place on.
    settings = {**config, **(config.get("slice_config") or {})}
    if variant.has_processor or checkpoint.files.has("preprocessor_config.json"):
        settings |= checkpoint.processor_config("image_processor")
    if not (config.get("slice_mode", True) and settings.get("slice_mode", True)):
        raise CheckpointError("slice_mode false is not supported. For pictures without slices, set max_slice_nums=1.")
    vision = VisionSpec(
        tower_type=variant.tower,
        tower=variant.tower.read_spec(checkpoint),
        num_queries=config.get("query_num", 64),
        query_positions=variant.query_positions,
        output_width=config["hidden_size"],
    )
    encoder = partial(VisionEncoder, vision)
    images = variant.images(settings, vision, encoder)
    return [images, Videos(settings, vision, encoder)] if variant.video else [images]
