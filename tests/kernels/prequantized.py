"""Random weights in the schemes of published checkpoints, and slow statements of what they mean."""

import torch
import torch.nn.functional as F

from omnizoo.kernels import QuantizedWeight, WeightScheme

SCHEMES = {
    "q8_0": WeightScheme(bits=8, group_size=32, zero=128),
    "q5_0": WeightScheme(bits=5, group_size=32, zero=16),
    "q4_1": WeightScheme(bits=4, group_size=32, has_minimums=True),
    "q4_k": WeightScheme(bits=4, group_size=32, block_size=256, has_minimums=True),
    "q5_k": WeightScheme(bits=5, group_size=32, block_size=256, has_minimums=True),
    "q6_k": WeightScheme(bits=6, group_size=16, block_size=256, zero=32),
    "awq": WeightScheme(bits=4, group_size=128, zero=None, scale_dtype=torch.bfloat16),
    "gptq": WeightScheme(bits=4, group_size=64, zero=None, has_order=True),
    "int8_channel": WeightScheme(bits=8, zero=None, scale_dtype=torch.float32),
    "everything": WeightScheme(bits=8, group_size=48, block_size=144, zero=None, has_minimums=True, has_order=True),
    "fp8_channel": WeightScheme(bits=8, is_float=True, scale_dtype=torch.float32),
    "fp8_block": WeightScheme(bits=8, is_float=True, group_size=128, scale_dtype=torch.float32),
    "fp8_narrow": WeightScheme(bits=8, is_float=True, group_size=16, scale_dtype=torch.bfloat16),
}


def random_quantized(scheme, outputs, inputs):
    """Its products with standard normal inputs are near 1 or below."""
    tensors, size = {}, inputs**-0.5 / (64 if scheme.block_size else 1)
    for name, (width, dtype) in scheme.tensors(inputs).items():
        if dtype == torch.float8_e4m3fn:
            values = torch.randn(outputs, width) * 64
        elif dtype == torch.uint8:
            values = torch.randint(2**scheme.bits, (outputs, width))
        elif dtype == torch.int8:
            values = torch.randint(-128, 128, (outputs, width))
        else:
            values = torch.randn(outputs, width) * size / (2**scheme.bits if name == "scales" else 2)
        tensors[name] = values.to(dtype)
    return QuantizedWeight(scheme=scheme, order=torch.randperm(inputs) if scheme.has_order else None, **tensors)


def exact(weight):
    if isinstance(weight, torch.Tensor):
        return weight.float()
    scheme, columns = weight.scheme, torch.arange(weight.levels.shape[1])
    group = columns // (scheme.group_size or len(columns))
    block = columns // scheme.block_size if scheme.block_size else group

    def of(tensor, index, default):
        return default if tensor is None else tensor[:, index].float()

    scales = of(weight.scales, block, 1) * of(weight.group_scales, group, 1)
    minimums = of(weight.minimums, block, 0) * of(weight.group_minimums, group, 1)
    values = scales * (weight.levels.float() - of(weight.zeros, group, scheme.zero)) - minimums
    if weight.order is None:
        return values
    is_input = weight.order >= 0
    return torch.empty(weight.shape).index_copy(1, weight.order[is_input], values[:, is_input])


def rounded(x, weight, instruction_set):
    """The inputs as `cpu` rounds them for a weight without filled-up groups."""
    if weight.scheme.is_float:
        return x.bfloat16().float() if instruction_set == "avx512_bf16" else x
    order = torch.arange(x.shape[1]) if weight.order is None else weight.order
    blocks = F.pad(x[:, order], (0, -len(order) % 32)).unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(dim=2, keepdim=True)
    blocks = (blocks * (torch.full_like(peaks, 127) / peaks)).round() * (peaks / 127)
    return blocks.flatten(1)[:, order.argsort()]
