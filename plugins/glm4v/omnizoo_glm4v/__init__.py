"""Zhipu's vision models: GLM-4V and CogAgent here, and in `v4_1` those from GLM-4.1V on."""

from omnizoo.plugin import Checkpoint, Family, PluginInfo, hookimpl
from omnizoo_glm4v.family import family_of_v4
from omnizoo_glm4v.v4_1.family import family_of_v4_1


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    models = ("GLM-4V-9B", "CogAgent-9B", "GLM-4.1V", "GLM-4.6V-Flash", "GLM-OCR")
    return PluginInfo(contract=(1, 1), models=models)


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    return family_of_v4(checkpoint) or family_of_v4_1(checkpoint)
