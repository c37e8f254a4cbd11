"""The hooks through which omnizoo learns of this family."""

from omnizoo.plugin import Checkpoint, DecoderSpec, Family, PluginInfo, PromptFormat, hookimpl

from .images import Images

NAME = "frozen"
MODEL_TYPE = "toy_frozen"


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 0), models=(NAME,))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    # Every plugin is asked about every checkpoint, so claim only your own.
    if checkpoint.model_type != MODEL_TYPE:
        return None
    decoder = DecoderSpec.from_config(checkpoint.config["text_config"])
    return Family(
        name=NAME,
        decoder=decoder,
        modalities=[Images(checkpoint, decoder.hidden_size)],
        prompt_format=PromptFormat(checkpoint),
    )
