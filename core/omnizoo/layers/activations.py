"""Activations, by the names that configs give them."""

from omnizoo.kernels import Activation
from omnizoo.types import CheckpointError

_BY_CONFIG_NAME: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation_named(name: str) -> Activation:
    if name not in _BY_CONFIG_NAME:
        raise CheckpointError(f"The activation {name!r} is not supported. Supported: {', '.join(_BY_CONFIG_NAME)}.")
    return _BY_CONFIG_NAME[name]
