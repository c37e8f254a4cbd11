"""Gemma 3 and Gemma 4."""

from omnizoo.plugin import Checkpoint, Family, PluginInfo, hookimpl
from omnizoo_gemma.v3.family import gemma3
from omnizoo_gemma.v4.family import gemma4

_FAMILIES = {"gemma3": gemma3, "gemma3_text": gemma3, "gemma4": gemma4, "gemma4_text": gemma4}


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Gemma 3", "Gemma 4"))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    family = _FAMILIES.get(checkpoint.model_type or "")
    return family(checkpoint) if family else None
