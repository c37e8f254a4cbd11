"""What each layer has beside its attention and its MLP: an input of its own in the small models, and a factor."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from omnizoo.layers import Linear, RMSNorm, Weights
from omnizoo.plugin import Activation, Cache, DecoderBlock, Modules, Step

_CARRIED = "per_layer_inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(DecoderBlock[Tensor]):
    """Before the layers: makes all their inputs, from a second table of tokens and from the stream as it enters."""

    body: str
    vocab_size: int
    pad_token_id: int
    """Looked up in place of the tokens of media."""
    num_layers: int
    width: int
    eps: float

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        body, columns = weights / self.body, self.num_layers * self.width
        table = body.matrix("embed_tokens_per_layer.weight", self.vocab_size, columns)
        return {
            "table": partial(weights.kernels.gather, table),
            "projection": Linear(body / "per_layer_model_projection", hidden_size, columns, bias=False),
            "norm": RMSNorm(body / "per_layer_projection_norm", self.width, self.eps),
        }

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        token_ids = step.token_ids.clone()
        for start, features in step.media_rows:
            token_ids[start : start + len(features)] = self.pad_token_id
        inputs = modules["norm"](modules["projection"](x).mul_(x.shape[1] ** -0.5).view(-1, self.width))
        inputs += modules["table"](token_ids).view_as(inputs).mul_(self.width**0.5)
        step.carried[_CARRIED] = inputs.mul_(0.5**0.5).view(len(x), self.num_layers, self.width)
        return x

    def working_values(self, native: bool) -> int:
        return 3 * self.num_layers * self.width


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(DecoderBlock[Tensor]):
    """Adds one layer's input, gated by the stream."""

    layer: int
    embedding: PerLayerEmbedding
    activation: Activation

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        width = self.embedding.width
        return {
            "gate": Linear(weights / "per_layer_input_gate", hidden_size, width, bias=False),
            "output": Linear(weights / "per_layer_projection", width, hidden_size, bias=False),
            "norm": RMSNorm(weights / "post_per_layer_input_norm", hidden_size, self.embedding.eps),
        }

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        gate = step.kernels.activation(modules["gate"](x), self.activation)
        return x.add_(modules["norm"](modules["output"](gate.mul_(step.carried[_CARRIED][:, self.layer]))))

    def working_values(self, native: bool) -> int:
        """All layers' inputs stay for the whole step."""
        return (self.embedding.num_layers + 2) * self.embedding.width


@dataclass(frozen=True)
class LayerScalar(DecoderBlock[Tensor]):
    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {"factor": weights.tensor("layer_scalar", 1)}

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        return x.mul_(modules["factor"])
