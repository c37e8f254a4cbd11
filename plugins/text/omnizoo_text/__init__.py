"""Llama, Mistral, Qwen2 and Qwen3 text models."""

from omnizoo.plugin import PluginInfo, hookimpl


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1))
