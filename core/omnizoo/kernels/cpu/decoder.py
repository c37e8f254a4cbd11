"""A whole decoder step as one native call. The weights are checked and described once."""

import torch
from torch import Tensor

from omnizoo.kernels.cpu import native
from omnizoo.kernels.cpu.arguments import Arguments, activation_code, describe_heads, new_output
from omnizoo.kernels.interface import DecoderWeights, LayerWeights, PagedBatch, Projection, Rotation


class CpuDecoder:
    def __init__(self, library: native.Library, weights: DecoderWeights, is_approximate: bool) -> None:
        self._library = library
        self._held = Arguments(library)
        self._heads = describe_heads(weights.num_heads, weights.num_kv_heads, weights.head_size, is_approximate)
        self._num_layers = len(weights.layers)
        self._hidden_size = weights.head.matrix.num_inputs
        self._vocab_size = weights.head.matrix.num_outputs
        layers = [self._describe_layer(f"layers[{index}]", layer) for index, layer in enumerate(weights.layers)]
        self._weights = native.DecoderWeights(
            layers=(native.LayerWeights * len(layers))(*layers),
            num_layers=len(layers),
            final_norm=self._held.address("final_norm", weights.final_norm, (self._hidden_size,)),
            head=self._describe_projection("head", weights.head, self._vocab_size, self._hidden_size),
            heads=self._heads,
            max_mlp_size=max((layer.down.matrix.num_inputs for layer in weights.layers), default=0),
            activation=activation_code(weights.activation),
            norm_eps=weights.norm_eps,
            branch_scale=weights.branch_scale,
        )

    def __call__(
        self, embeddings: Tensor, rotation: Rotation, batch: PagedBatch, cache: Tensor, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        arguments = Arguments(self._library)
        inputs = arguments.rows("embeddings", embeddings, ("tokens", self._hidden_size))
        wanted = arguments.address("output_rows", output_rows, ("rows",), torch.int32)
        num_tokens, num_outputs = embeddings.shape[0], output_rows.shape[0]
        hidden_states, logits = new_output(num_outputs, self._hidden_size), new_output(num_outputs, self._vocab_size)
        self._library.decode(
            self._weights,
            inputs,
            arguments.rotation(rotation, num_tokens, self._heads.head_size),
            arguments.batch(batch, num_tokens),
            arguments.cache(cache, self._heads, layers=(self._num_layers,)),
            native.DecoderOutputs(
                wanted,
                num_outputs,
                native.Rows(hidden_states.data_ptr(), self._hidden_size),
                native.Rows(logits.data_ptr(), self._vocab_size),
            ),
        )
        return hidden_states, logits

    def _describe_layer(self, name: str, layer: LayerWeights) -> native.LayerWeights:
        hidden_size, mlp_size = self._hidden_size, layer.down.matrix.num_inputs
        query_width = self._heads.num_heads * self._heads.head_size
        kv_width = self._heads.num_kv_heads * self._heads.head_size
        head_shape = (self._heads.head_size,)
        head_norms = [self._held.address(f"{name}.head_norms", norm, head_shape) for norm in layer.head_norms or ()]
        query_norm, key_norm = head_norms or (None, None)
        return native.LayerWeights(
            attention_norm=self._held.address(f"{name}.attention_norm", layer.attention_norm, (hidden_size,)),
            qkv=self._describe_projection(f"{name}.qkv", layer.qkv, query_width + 2 * kv_width, hidden_size),
            output=self._describe_projection(f"{name}.output", layer.output, hidden_size, query_width),
            mlp_norm=self._held.address(f"{name}.mlp_norm", layer.mlp_norm, (hidden_size,)),
            gate_up=self._describe_projection(f"{name}.gate_up", layer.gate_up, 2 * mlp_size, hidden_size),
            down=self._describe_projection(f"{name}.down", layer.down, hidden_size, mlp_size),
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def _describe_projection(
        self, name: str, projection: Projection, num_outputs: int, num_inputs: int
    ) -> native.Projection:
        shape = [projection.matrix.num_outputs, projection.matrix.num_inputs]
        if shape != [num_outputs, num_inputs]:
            raise ValueError(f"{name} must have shape {[num_outputs, num_inputs]}, but has {shape}")
        return self._held.projection(name, projection.matrix, projection.bias)
