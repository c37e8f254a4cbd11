"""Writes tiny checkpoints in each tool's layout, beside the float32 weights that they stand for."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

GROUP = 32


def packed(levels, bits):
    """Along the last axis, the lowest bits first."""
    count = 32 // bits
    levels = np.pad(levels.numpy().astype(np.uint32), [(0, 0), (0, -levels.shape[1] % count)])
    words = (levels.reshape(len(levels), -1, count) << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, dtype=np.uint32)
    return torch.from_numpy(words.view(np.int32))


def rounded(weight, bits, *, symmetric, size=GROUP, scattered=False):
    """Levels, scales, zeros, each input's group, and the values."""
    outputs, inputs = weight.shape
    groups = (torch.randperm(inputs) if scattered else torch.arange(inputs)) // (size or inputs)
    shape, middle = (outputs, int(groups.max()) + 1), 2 ** (bits - 1)
    scales = (weight.std() * (2 + 2 * torch.rand(shape)) / middle).half()
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-3, 4, shape))
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return levels, scales, zeros, groups.int(), (levels - zeros[:, groups]) * scales[:, groups].float()


def awq():
    def write(module, weight):
        if len(weight) % 8:
            return None
        levels, scales, zeros, _, values = rounded(weight, 4, symmetric=False)
        order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": packed(levels[order].T, 4), "qzeros": packed(zeros[order].T, 4), "scales": scales.T}
        return {f"{module}.{name}": tensor for name, tensor in tensors.items()}, values

    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}, write


def gptq(bits=4, version="gptq", size=GROUP, **settings):
    settings = {"bits": bits, "group_size": size or -1, "sym": True, "desc_act": False, **settings}

    def write(module, weight):
        if len(weight) % 8:
            return None
        own = next((own for key, own in settings.get("dynamic", {}).items() if key.strip("+:.*") in module), {})
        width, scattered = own.get("bits", bits), settings["desc_act"]
        levels, scales, zeros, groups, values = rounded(
            weight, width, symmetric=settings["sym"], size=own.get("group_size", size), scattered=scattered
        )
        zeros = packed(zeros.T - int(version == "gptq"), width)
        tensors = {"qweight": packed(levels, width).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}
        return {f"{module}.{name}": tensor for name, tensor in tensors.items()}, values

    return {"quant_method": "gptq", "checkpoint_format": version, **settings}, write


def compressed(bits=4, *, symmetric=True, size=GROUP, scattered=False, is_packed=True):
    def write(module, weight):
        levels, scales, zeros, groups, values = rounded(
            weight, bits, symmetric=symmetric, size=size, scattered=scattered
        )
        middle = 2 ** (bits - 1)
        if is_packed:
            tensors = {"_packed": packed(levels, bits), "_shape": torch.tensor(weight.shape)}
            zeros = packed(zeros.T, bits).T
        else:
            tensors, zeros = {"": (levels - middle).to(torch.int8)}, (zeros - middle).to(torch.int8)
        tensors |= {"_scale": scales} | ({} if symmetric else {"_zero_point": zeros})
        tensors |= {"_g_idx": groups} if scattered else {}
        return {f"{module}.weight{name}": tensor for name, tensor in tensors.items()}, values

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": size}
    weights |= {"strategy": "group" if size else "channel", "actorder": "group" if scattered else None}
    return compressed_settings("pack-quantized" if is_packed else "int-quantized", weights), write


def compressed_settings(layout, weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def in_fp8(weight, rows, columns):
    """Levels, scales and values, for a matrix or a stack of them. A size of None spans the whole side."""
    down, across = (torch.arange(n) // (size or n) for n, size in zip(weight.shape[-2:], (rows, columns), strict=True))
    scales = weight.std() * (1 + torch.rand(*weight.shape[:-2], down[-1] + 1, across[-1] + 1)) / 40
    spread = scales[..., down, :][..., across]
    levels = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return levels, scales, levels.float() * spread


def fp8(rows=16, columns=GROUP, *, is_compressed=False):
    def write(module, weight):
        name = module if weight.ndim == 3 else f"{module}.weight"
        levels, scales, values = in_fp8(weight, rows, columns)
        if rows is None and weight.ndim == 2:
            return {name: levels, f"{name}_scale": scales.view(()), f"{module}.input_scale": torch.ones(())}, values
        return {name: levels, f"{name}_scale" + "_inv" * (not is_compressed): scales}, values

    write.takes_fused_experts = True
    block = [rows, columns] if columns else None
    if is_compressed:
        weights = {"num_bits": 8, "type": "float", "strategy": "block" if block else "channel"}
        return compressed_settings("float-quantized", weights | {"block_structure": block}), write
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, write


def with_separate_experts(weights, hidden_size):
    separate = {}
    for name, weight in weights.items():
        module, _, fused = name.rpartition(".")
        if weight.ndim != 3 or fused not in ("gate_up_proj", "down_proj"):
            separate[name] = weight
            continue
        gate_up, down = weights[f"{module}.gate_up_proj"], weights[f"{module}.down_proj"]
        is_plain = gate_up.shape[1:] == (2 * down.shape[2], hidden_size)
        own = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        for index, expert in enumerate(weight if is_plain else weight.mT):
            parts = zip(own, expert.chunk(len(own)), strict=True)
            separate |= {f"{module}.{index}.{part}.weight": rows for part, rows in parts}
    return separate


def write_pair(pack, folder, quantiser, takes=lambda name: True):
    """The quantised checkpoint and its float32 twin. By default every matrix is quantised, tables and towers too."""
    torch.manual_seed(0)
    settings, write = quantiser
    config = json.loads((pack.model / "config.json").read_text())
    weights = {name: tensor.float() for name, tensor in load_file(pack.model / "model.safetensors").items()}
    if not (takes_fused := hasattr(write, "takes_fused_experts")):
        weights = with_separate_experts(weights, config.get("text_config", config).get("hidden_size"))
    stored = {}
    for name, weight in weights.items():
        is_fused = takes_fused and weight.ndim == 3 and name.endswith("_proj")
        is_matrix = weight.ndim == 2 and name.endswith(".weight") and weight.shape[1] % 8 == 0
        if (is_fused or is_matrix) and takes(name) and (written := write(name.removesuffix(".weight"), weight)):
            tensors, weights[name] = written
            stored |= tensors
        else:
            stored[name] = weight
    for name, tensors in (("quantised", stored), ("twin", weights)):
        copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
        save_file(copies, pack.copy(folder / name) / "model.safetensors")
    (folder / "quantised/config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder / "quantised", folder / "twin"
