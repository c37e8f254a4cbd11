"""A plugin for transformers' Qwen2-MoE, which has a shared expert and nothing else out of the ordinary."""

from omnizoo.plugin import DecoderSpec, Family, PluginInfo, PromptFormat, hookimpl


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 1))


@hookimpl
def omnizoo_family(checkpoint):
    if checkpoint.model_type != "qwen2_moe":
        return None
    decoder = DecoderSpec.from_config(checkpoint.config, qkv_bias=True, hybrid=True)
    return Family(name="Mixture", decoder=decoder, modalities=[], prompt_format=PromptFormat(checkpoint))
