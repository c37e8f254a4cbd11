"""GPT-NeoX as a plugin. Its parallel branches, LayerNorm, plain MLP and interleaved heads fit no `DecoderSpec`."""

from functools import partial

from omnizoo.layers import MLP, LayerNorm, Linear
from omnizoo.plugin import DecoderNames, DecoderSpec, Family, PluginInfo, PromptFormat, hookimpl


class Layer:
    def __init__(self, spec, weights, index):
        hidden, widths = spec.hidden_size, (spec.hidden_size, spec.mlp_size, spec.hidden_size)
        self.spec, self.index, self.kernels = spec, index, weights.kernels
        self.attention_norm = LayerNorm(weights / "input_layernorm", hidden, spec.norm_eps)
        self.qkv = Linear(weights / "attention.query_key_value", hidden, 3 * hidden)
        self.output = Linear(weights / "attention.dense", hidden, hidden)
        self.mlp_norm = LayerNorm(weights / "post_attention_layernorm", hidden, spec.norm_eps)
        self.mlp = MLP(weights / "mlp", ("dense_h_to_4h",), "dense_4h_to_h", widths, spec.activation)

    def __call__(self, x, step):
        heads = self.qkv(self.attention_norm(x)).view(len(x), self.spec.num_heads, 3, self.spec.head_size)
        queries, keys, values = heads.unbind(2)
        self.kernels.rotate_(queries, step.rotation)
        self.kernels.rotate_(keys, step.rotation)
        attended = self.output(step.attend(self.index, queries, keys, values), residual=x)
        return self.mlp(self.mlp_norm(x), residual=attended)


class NeoX:
    def __init__(self, spec, weights):
        self.layers = [Layer(spec, weights / spec.names.layers / i, i) for i in range(spec.num_layers)]
        self.norm = LayerNorm(weights / "gpt_neox.final_layer_norm", spec.hidden_size, spec.norm_eps)
        self.head = Linear(weights / spec.names.head, spec.hidden_size, spec.vocab_size, bias=False)

    def __call__(self, x, step):
        for layer in self.layers:
            x = layer(x, step)
        return x

    def logits(self, x):
        return self.head(self.norm(x))


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 0), models=("GPT-NeoX",))


@hookimpl
def omnizoo_family(checkpoint):
    if checkpoint.model_type != "gpt_neox":
        return None
    names = DecoderNames(embedding="gpt_neox.embed_in", layers="gpt_neox.layers", head="embed_out")
    spec = DecoderSpec.from_config(checkpoint.config, names=names, norm_eps=checkpoint.config["layer_norm_eps"])
    return Family(
        name="GPT-NeoX",
        decoder=spec,
        decoder_module=partial(NeoX, spec),
        modalities=[],
        prompt_format=PromptFormat(checkpoint),
    )
