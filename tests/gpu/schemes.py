"""Random weights in the schemes that checkpoints use, and their values by a slow reading of the definition."""

import torch

from omnizoo.kernels import QuantizedWeight, WeightScheme

SCHEMES = {
    "q4_k": WeightScheme(bits=4, group_size=32, block_size=256, has_minimums=True),
    "q5_1": WeightScheme(bits=5, group_size=32, has_minimums=True),
    "q6_k": WeightScheme(bits=6, group_size=16, block_size=256, zero=32),
    "q8_0": WeightScheme(bits=8, group_size=32, zero=128),
    "awq": WeightScheme(bits=4, group_size=48, zero=None, scale_dtype=torch.bfloat16),
    "gptq": WeightScheme(bits=4, group_size=128, zero=None, has_order=True),
    "int8-channel": WeightScheme(bits=8, zero=None, scale_dtype=torch.float32),
    "fp8-block": WeightScheme(bits=8, is_float=True, group_size=128, scale_dtype=torch.float32),
}


def random_weight(name, outputs, inputs, seed=0, fillers=0):
    """A scheme's name, or a type for plain weights. `fillers` are columns beyond the inputs, if they have an order."""
    generator = torch.Generator().manual_seed(seed)
    if isinstance(name, torch.dtype):
        return (torch.randn(outputs, inputs, generator=generator) / 8).to(name)
    scheme, tensors = SCHEMES[name], {}
    columns = inputs + fillers * scheme.has_order
    largest = (448 if scheme.is_float else 2**scheme.bits) * (64 if scheme.block_size else 1)
    for field, (width, dtype) in scheme.tensors(columns).items():
        noise = torch.randn(outputs, width, generator=generator)
        if dtype == torch.uint8:
            values = torch.randint(2**scheme.bits, noise.shape, generator=generator)
        elif field in ("scales", "minimums"):
            values = noise / largest / 4
        else:
            values = (noise * 40).clamp(-127, 127)
        tensors[field] = values.to(dtype)
    order = (torch.randperm(columns, generator=generator) - (columns - inputs)).clamp(min=-1)
    return QuantizedWeight(scheme=scheme, order=order if scheme.has_order else None, **tensors)


def values_of(parts):
    return torch.cat([part.float() if torch.is_tensor(part) else _values(part) for part in parts])


def _values(weight):
    scheme, columns = weight.scheme, weight.levels.shape[1]
    result = torch.full(weight.shape, torch.nan)
    for column, source in enumerate(range(columns) if weight.order is None else weight.order.tolist()):
        group = column // (scheme.group_size or columns)
        block = column // scheme.block_size if scheme.block_size else group
        scale = weight.scales[:, block].float()
        minimum = weight.minimums[:, block].float() if scheme.has_minimums else 0
        if scheme.block_size:
            scale = scale * weight.group_scales[:, group]
            minimum = minimum * weight.group_minimums[:, group] if scheme.has_minimums else 0
        zero = weight.zeros[:, group] if scheme.zero is None else scheme.zero
        if source >= 0:
            result[:, source] = scale * (weight.levels[:, column].float() - zero) - minimum
    return result
