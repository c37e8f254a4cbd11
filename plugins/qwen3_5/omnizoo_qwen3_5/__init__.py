"""Qwen3.5, 3.6 and 3.8."""

from omnizoo.plugin import PluginInfo, hookimpl


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1))
