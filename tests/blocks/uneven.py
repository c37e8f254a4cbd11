"""A Llama whose layers differ in their heads, widths and norms, and the last of which has no attention."""

from dataclasses import replace

from omnizoo.plugin import Attention, DecoderSpec, Family, GatedMLP, Norm, PluginInfo, PromptFormat, hookimpl

# Heads, KV heads, the MLP's width and activation, and the norms' epsilon.
LAYERS = [(4, 2, 48, "silu", 1e-6), (2, 1, 81, "relu", 0.1), (0, 0, 20, "gelu", 1e-3)]
HEAD_SIZE = 16


def layer(num_heads, num_kv_heads, width, activation, eps):
    mlp = GatedMLP(norm=Norm("post_attention_layernorm", eps), width=width, activation=activation)
    if not num_heads:
        return (mlp,)
    norm = Norm("input_layernorm", eps)
    return Attention(norm=norm, num_heads=num_heads, num_kv_heads=num_kv_heads, head_size=HEAD_SIZE), mlp


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 1))


@hookimpl
def omnizoo_family(checkpoint):
    if checkpoint.model_type != "llama":
        return None
    spec = DecoderSpec.from_config(checkpoint.config)
    if checkpoint.config["is_uneven"]:
        spec = replace(spec, layers=tuple(layer(*sizes) for sizes in LAYERS))
    return Family(name="Uneven", decoder=spec, modalities=[], prompt_format=PromptFormat(checkpoint))
