"""A quantised checkpoint's tensors, under the names and shapes that the original model had."""

import re

import torch

from omnizoo.checkpoint.schemes.method import Method
from omnizoo.checkpoint.tensors import Index, TensorFiles, Weight

# For rounding activations, keys and values. They keep their bits here, as the method's warnings say.
_UNAPPLIED = re.compile(r"[._]((input|output|activation)_|(?<=\.)(q|k|v|kv|prob)_)(scale|zero_point)$")


class QuantizedFiles(TensorFiles):
    def __init__(self, stored: TensorFiles, method: Method) -> None:
        super().__init__([])
        self.paths, self.method = stored.paths, method.name
        self._stored, self._method = stored, method
        self._layers = {layer.name: layer for layer in method.layers(stored)}
        stored.close()
        taken = {name for layer in self._layers.values() for name in layer.sources}
        for name, shape in stored.shapes.items():
            if name not in taken and not (_UNAPPLIED.search(name) and self._belongs_to_a_layer(name)):
                self.shapes[name], self.dtypes[name] = shape, stored.dtypes[name]
        for name, layer in self._layers.items():
            self.shapes[name], self.dtypes[name], self.schemes[name] = layer.shape, torch.float32, layer.scheme

    def reopened(self) -> TensorFiles:
        return QuantizedFiles(self._stored.reopened(), self._method)

    def read(self, name: str, index: Index = ()) -> Weight:
        if (layer := self._layers.get(name)) is None:
            return self._stored.read(name, index)
        return layer.read_part(index, transposed=False) if index else layer.read()

    def read_transposed(self, name: str, index: Index = ()) -> Weight:
        if (layer := self._layers.get(name)) is None:
            return self._stored.read_transposed(name, index)
        return layer.read_part(index, transposed=True)

    def close(self) -> None:
        self._stored.close()

    def _belongs_to_a_layer(self, name: str) -> bool:
        """A model may have an `output_scale` of its own."""
        owner = _UNAPPLIED.sub("", name)
        return owner.endswith(("attn", "attention", "k_proj", "v_proj")) or any(
            weight in self._layers for weight in (owner, f"{owner}.weight")
        )
