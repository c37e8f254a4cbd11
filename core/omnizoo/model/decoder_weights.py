"""A decoder's modules, built from its spec: once for the base model, and once for each adapter."""

from torch import Tensor

from omnizoo.kernels import DecoderWeights, LayerWeights, Projection
from omnizoo.layers import Linear, RMSNorm, StackedLinear, Weights
from omnizoo.plugin import DecoderSpec


class Embedding:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        self.kernels = weights.kernels
        self.matrix = weights.matrix("weight", spec.vocab_size, spec.hidden_size)
        self.update = weights.source.update(weights.prefix, spec.hidden_size, spec.vocab_size)
        self.scale = spec.embedding_scale

    def __call__(self, token_ids: Tensor) -> Tensor:
        x = self.kernels.gather(self.matrix, token_ids)
        if self.update:
            x = self.kernels.linear(self.kernels.gather(self.update.down, token_ids), self.update.up, residual=x)
        return x if self.scale == 1 else x.mul_(self.scale)


class DecoderLayer:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names, hidden = spec.names, spec.hidden_size
        queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        self.attention_norm = RMSNorm(weights / names.attention_norm, hidden, spec.norm_eps)
        self.qkv = _stacked(weights, hidden, names.qkv, [queries, keys, keys], spec.qkv_bias)
        self.output = Linear(weights / names.output, queries, hidden, bias=spec.output_bias)
        self.mlp_norm = RMSNorm(weights / names.mlp_norm, hidden, spec.norm_eps)
        self.gate_up = _stacked(weights, hidden, names.gate_up, [spec.mlp_size] * 2, spec.mlp_bias)
        self.down = Linear(weights / names.down, spec.mlp_size, hidden, bias=spec.mlp_bias)
        head_norms = (names.query_norm, names.key_norm) if spec.qk_norm else ()
        self.head_norms = [RMSNorm(weights / name, spec.head_size, spec.norm_eps) for name in head_norms]


class DecoderModules:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names = spec.names
        self.spec = spec
        self.embedding = Embedding(weights / names.embedding, spec)
        self.layers = [DecoderLayer(weights / names.layers / index, spec) for index in range(spec.num_layers)]
        self.final_norm = RMSNorm(weights / names.final_norm, spec.hidden_size, spec.norm_eps)
        self.head = Linear(weights / names.head, spec.hidden_size, spec.vocab_size, bias=False)

    def for_fusing(self) -> DecoderWeights:
        """The plain weights, without any adapter's low-rank updates."""
        layers = [
            LayerWeights(
                attention_norm=layer.attention_norm.weight,
                qkv=_projection(layer.qkv),
                output=_projection(layer.output),
                mlp_norm=layer.mlp_norm.weight,
                gate_up=_projection(layer.gate_up),
                down=_projection(layer.down),
                head_norms=(layer.head_norms[0].weight, layer.head_norms[1].weight) if self.spec.qk_norm else None,
            )
            for layer in self.layers
        ]
        return DecoderWeights(
            layers=layers,
            final_norm=self.final_norm.weight,
            head=_projection(self.head),
            num_heads=self.spec.num_heads,
            num_kv_heads=self.spec.num_kv_heads,
            head_size=self.spec.head_size,
            norm_eps=self.spec.norm_eps,
            activation=self.spec.activation,
            branch_scale=self.spec.branch_scale,
        )


def _stacked(weights: Weights, inputs: int, names: tuple[str, ...], widths: list[int], bias: bool) -> StackedLinear:
    outputs = dict(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
    return StackedLinear(weights, inputs, outputs, biased=names if bias else ())


def _projection(linear: StackedLinear) -> Projection:
    return Projection(matrix=linear.matrix, bias=linear.bias)
