"""The hooks that a plugin implements, in a module named by an entry point of the group `omnizoo`."""

from dataclasses import dataclass

import pluggy
import torch

from omnizoo.checkpoint import Checkpoint
from omnizoo.kernels import Kernels
from omnizoo.plugin.family import Family

CONTRACT = (1, 1)
"""The contract that this core offers. A minor version only adds; a major one may break."""

hookimpl = pluggy.HookimplMarker("omnizoo")
_hookspec = pluggy.HookspecMarker("omnizoo")


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    contract: tuple[int, int]
    """The major version that the plugin was written for, and the least minor version that it needs."""
    models: tuple[str, ...] = ()
    """What it serves, for `omnizoo plugins`."""


@dataclass(frozen=True, kw_only=True)
class KernelRequest:
    name: str
    device: torch.device
    dtype: torch.dtype
    """The type that activations should have."""


@_hookspec
def omnizoo_plugin() -> PluginInfo:  # type: ignore[empty-body]
    """Describe the plugin. Required; called once, when it is loaded."""


@_hookspec
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    """Return the checkpoint's family, or None if it is not yours. Every plugin is asked.

    Decide from the config, files and tensors, never from the folder's name. Raise `CheckpointError` for a checkpoint
    of your kind that you cannot run; users see it unless another plugin serves the checkpoint.
    """


@_hookspec
def omnizoo_kernels(request: KernelRequest) -> Kernels | None:
    """Return the back end that the user named with `kernels=`, or None if it is not yours. Provisional."""
