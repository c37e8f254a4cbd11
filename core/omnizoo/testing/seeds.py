"""Random weights that any release on any machine can make again, so that a pack need not store them."""

import math
import re
from collections.abc import Mapping

from torch import Tensor

from omnizoo.checkpoint.shortened import Seed

_QUIET = 1 / 8
_FEEDS_THE_STREAM = re.compile(
    r"embed_tokens\.|embedding(s|_table)?(\.|$)|(patch|pos)_embed|embed_positions"
    r"|\.(o_proj|out_proj|down_proj|w2|attn\.proj|mlp\.(linear_)?fc2|\d+\.fc2)(\.|$)"
)
_FINAL_NORM = re.compile(r"(^|\.)(model|language_model|decoder)\.(norm|\w+_norm|final_layernorm)\.weight$")
_MULTIPLIES = re.compile(r"(weight|scale|scalar|gamma|lambda_\d)$")


def seeds_for(tensors: Mapping[str, Tensor], number: int) -> dict[str, Seed]:
    """transformers starts norms at one and biases at zero, which would hide a plugin that forgets them.

    The residual stream is kept small, since a norm's epsilon shows only beside a small variance.
    """
    is_tied = not any(name.endswith(("lm_head.weight", "proj_out.weight")) for name in tensors)
    seeds = {}
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.numel() or "inv_freq" in name:
            continue
        if tensor.ndim > 1:
            inputs = tensor.shape[-1] if "experts" in name or "_table" in name else tensor[0].numel()
            mean, spread = 0.0, math.sqrt(3 / inputs)
        elif name.endswith(("_min", "_max")):  # of a clamp
            mean, spread = (2.0 if name.endswith("_max") else -2.0), 0.25
        else:
            mean, spread = (1.0 if _MULTIPLIES.search(name) else 0.0), 0.35
        gain = _QUIET if not mean and _FEEDS_THE_STREAM.search(name) else 1.0
        if is_tied and _FINAL_NORM.search(name):  # a quiet embedding as the head would flatten the logits
            gain = 1 / _QUIET
        elif name.endswith("q_norm.weight"):  # unscaled scores would make the softmax enlarge every rounding
            gain = 0.5
        seeds[name] = Seed(text=f"{number} {name}", shape=list(tensor.shape), mean=mean * gain, spread=spread * gain)
    return seeds
