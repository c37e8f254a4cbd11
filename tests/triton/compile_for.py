"""Compile, with no GPU, what the back end would launch: `compile_for.py CAPABILITY DTYPE quick|all HEAD_SIZE...`.

The tensors have shapes and no values, so reading one back to the host fails. Prints a line of JSON for each variant.
"""

import json
import sys
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from gpu.schemes import SCHEMES, random_weight
from omnizoo.kernels import AttentionRule, DeltaRule, ExpertWeights, PagedBatch, Rotation, Window
from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedCrossAttention,
    FusedGatedMLP,
    FusedHead,
    FusedPlainMLP,
    Projection,
)
from omnizoo.kernels.triton import TritonKernels

RULE = AttentionRule(scale=1.0, soft_cap=50.0, window=512, sees_ahead=True)


def compile_instead_of_launching(capability):
    """Returns the variants compiled so far, by hash."""
    target = GPUTarget("cuda", capability, 32)
    stand_in = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    driver.set_active(stand_in)
    variants, run = {}, JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        variants[kernel.hash] = kernel

    JITFunction.run = compile_only
    return variants


def empty(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype or kernels.dtype, device="meta")


def indices(*shape):
    """Cut from one upload, as a step's are, and so aligned in no particular way."""
    return empty(shape[0] + torch.Size(shape).numel(), dtype=torch.int32)[shape[0] :].view(shape)


def rotation(tokens, pairs, style):
    return Rotation(cos=(angles := empty(tokens, pairs, dtype=torch.float32)), sin=angles, style=style)


def paged_batch(tokens, sequences):
    return PagedBatch(
        query_starts=indices(sequences + 1), lengths=indices(sequences), page_table=indices(sequences, tokens),
        slots=indices(tokens), state_sources=indices(sequences), state_targets=indices(tokens),
        horizons=indices(tokens), window_page_table=indices(sequences, tokens), window_slots=indices(tokens),
        cross_page_table=indices(sequences, tokens), cross_lengths=indices(sequences),
    )  # fmt: skip


def decode(size, tokens, sequences, style="neox", is_fused=True, rule=None):
    pages = 1 << (20 if tokens > 2 else 4)  # offsets beyond 32 bits must compile nothing anew either
    cache, batch = kernels.allocate_cache(1, pages, 2, size, kernels.dtype), paged_batch(tokens, sequences)
    is_gated = size == 256  # as published, and only a quarter of such a head rotates
    if not is_fused:
        kernels.paged_attention(*empty(tokens, 16, size).split([12, 2, 2], 1), batch, cache[0])
        return

    def projection(outputs, inputs):
        return Projection(matrix=kernels.pack(empty(outputs, inputs)))

    norm = {"norm": empty(1536), "norm_eps": 1e-6}
    mixer = FusedAttention(
        **norm, qkv=projection((16 + 12 * is_gated) * size, 1536), output=projection(1536, 12 * size),
        num_heads=12, num_kv_heads=2, head_size=size, output_gate=is_gated,
        head_norms=(empty(size), empty(size)) if style == "neox" else None,
    )  # fmt: skip
    mlp = FusedGatedMLP(**norm, gate_up=projection(2 * 8960, 1536), down=projection(1536, 8960), activation="silu")
    if rule:
        mixer = replace(mixer, rule=rule, post_norm=empty(1536), rotation=int(size == 512))
    decoder = kernels.fuse_blocks([mixer, mlp], FusedHead(**norm, output=projection(1000, 1536)))
    angles = [rotation(tokens, pairs, style) for pairs in (size // (8 if is_gated else 2), 0)]
    decoder(empty(tokens, 1536), angles, batch, cache, indices(sequences))


def attend_across(tokens, sequences):
    def projection(outputs, inputs):
        return Projection(matrix=kernels.pack(empty(outputs, inputs)), bias=empty(outputs))

    norm, square = {"norm": empty(1280), "norm_bias": empty(1280), "norm_eps": 1e-5}, projection(1280, 1280)
    sizes = {"num_heads": 20, "num_kv_heads": 20, "head_size": 64}
    blocks = [
        FusedAttention(**norm, **sizes, qkv=projection(3840, 1280), output=square),
        FusedCrossAttention(**norm, **sizes, query=square, output=square, rule=AttentionRule(crosses=True)),
        FusedPlainMLP(**norm, up=projection(5120, 1280), down=projection(1280, 5120), activation="gelu"),
    ]
    cache = kernels.allocate_cache(2, 1 << 16, 20, 64, kernels.dtype)
    kernels.write_cache(*empty(1500, 40, 64).chunk(2, 1), indices(1500), cache[1])
    decoder, batch = kernels.fuse_blocks(blocks, FusedHead(**norm, output=square)), paged_batch(tokens, sequences)
    decoder(empty(tokens, 1280), [rotation(tokens, 0, "neox")], batch, cache, indices(sequences))


def encode(size, tokens, style="neox"):
    heads = empty(tokens, 48, size)
    kernels.rotate_(heads[:, :32], rotation(tokens, size // 2, style))
    kernels.attention(*heads.chunk(3, 1), [Window(0, tokens, 0, tokens)])


def multiply(quantization, tokens, outputs=1536, activation=None):
    matrix = kernels.pack(empty(outputs, 1536), quantization)
    kernels.linear(empty(tokens, 1536), matrix, empty(outputs), activation, empty(tokens, outputs))
    kernels.gather(matrix, empty(tokens, dtype=torch.int64))


@cache
def prequantized(names, outputs, inputs):
    return kernels.pack_quantized([random_weight(name, outputs, inputs) for name in names])


def multiply_parts(names, tokens, outputs=256):
    matrix = prequantized(names, outputs, 1536)
    kernels.linear(empty(tokens, 1536), matrix, empty(matrix.num_outputs), None, empty(tokens, matrix.num_outputs))
    return matrix


def mix_parts(names, tokens):
    gate_up, down = prequantized(names[:2], 512, 2048), prequantized(names[2:], 2048, 512)
    experts = ExpertWeights(
        gate_up=[gate_up] * 256, down=[down] * 256, activation="silu", num_taken=8, renormalizes=True
    )
    kernels.mix_experts(empty(tokens, 2048), empty(tokens, 256), experts)


def recur(tokens, sequences, key_size=128, value_size=128):
    floats = partial(empty, dtype=torch.float32)
    channels = 32 * (key_size + value_size)
    rule = DeltaRule(
        num_key_heads=16, num_value_heads=32, key_size=key_size, value_size=value_size, convolution=floats(4, channels),
        decay_rates=floats(32), decay_biases=floats(32), norm=floats(value_size), norm_eps=1e-6,
    )  # fmt: skip
    x, states = empty(tokens, channels + 32 * value_size), floats(1 << 12, rule.state_size)
    kernels.gated_delta_rule(x, empty(tokens, 64), rule, paged_batch(tokens, sequences), states)


def mix(quantization, tokens, hidden=2048, width=512):
    gate_up, down = (kernels.pack(empty(*shape), quantization) for shape in [(2 * width, hidden), (hidden, width)])
    experts = ExpertWeights(
        gate_up=[gate_up] * 256, down=[down] * 256, activation="silu", num_taken=8, renormalizes=True,
        scales=empty(256, dtype=torch.float32) if quantization is None else None,
    )  # fmt: skip
    kernels.sigmoid_gate(kernels.mix_experts(empty(tokens, hidden), empty(tokens, 256), experts), empty(tokens, 1))


def run_everything(sizes, is_quick, one, few, many):
    """With three lengths, which select different tiles."""
    for size in sizes:
        decode(size, one, one)
        if size >= 256:
            for tokens, sequences in [(one, one), (many, one), (many, many)]:
                decode(size, tokens, sequences, rule=RULE)
        if size > 256:  # no encoder has such heads
            decode(size, many, one)
            continue
        encode(size, many)
        if not is_quick:
            decode(size, many, one)
            decode(size, many, many, "interleaved")
            decode(size, one, one, is_fused=False)
            encode(size, few, "interleaved")
    multiply("int4", one)
    multiply_parts(("fp8-block",), one)
    recur(many, one, 16, 16)
    mix(None, few)
    if not is_quick:
        kernels.linear(empty(many, 3420), kernels.pack(empty(1280, 3420)))
        for tokens, sequences in [(one, one), (many, one), (many, many)]:
            attend_across(tokens, sequences)
        for tokens in (one, many):
            recur(tokens, one)
            recur(tokens, one, 24, 5)
        mix(None, few, 41, 19)
        logits = empty(few, 151_936, dtype=torch.float32)
        kernels._choose_tokens(logits, empty(few, 8, dtype=torch.float64), logits)
        for quantization in (None, "int8", "int4"):
            for tokens in (1, few, 2 * many):
                mix(quantization, tokens)
        kernels.layer_norm(empty(many, 1152), empty(1152), empty(1152), 1e-6)
        for activation in ("gelu", "gelu_tanh", "quick_gelu", "relu"):
            kernels.linear(empty(many, 1152), kernels.pack(empty(4304, 1152)), None, activation, empty(many, 4304))
        for quantization in ("int8", "int4"):
            multiply(quantization, one, 17920, "gelu")
            for tokens in (one, few, many):
                multiply(quantization, tokens)
        for names in [(name,) for name in SCHEMES] + [(torch.float32, torch.bfloat16)]:
            kernels.gather(multiply_parts(names, one, 8192), empty(one, dtype=torch.int64))
            for tokens in (one, few, many):
                multiply_parts(names, tokens)
        for names in [("q4_k", "q4_k", "q6_k"), ("gptq",) * 3, ("fp8-block",) * 3, ("q5_1", torch.float32, "awq")]:
            for tokens in (1, few, 2 * many):
                mix_parts(names, tokens)


if __name__ == "__main__":
    capability, dtype, extent, *sizes = sys.argv[1:]
    variants = compile_instead_of_launching(int(capability))
    kernels = TritonKernels("meta", getattr(torch, dtype))
    for one in (1, 2):  # a single token has products of its own
        run_everything(list(map(int, sizes)), extent == "quick", one, 32, 512)
    known = set(variants)
    for lengths in [(3, 33, 301), (16, 63, 1025)]:
        run_everything(list(map(int, sizes)), extent == "quick", *lengths)
    for key, kernel in variants.items():
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "uses_tf32": ".tf32" in kernel.asm["ptx"]}
        print(json.dumps(facts | {"is_for_a_new_length": key not in known}))
