"""The encoder block's optional parts, against transformers' vision layers."""

from functools import partial

import pytest
import torch
from transformers import GlmOcrVisionConfig, InternVLVisionConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.glm_ocr.modeling_glm_ocr import GlmOcrVisionBlock
from transformers.models.internvl.modeling_internvl import InternVLVisionLayer

from omnizoo.kernels.cpu import CpuKernels
from omnizoo.layers import Block, BlockNames, BlockSpec, LayerNorm, RMSNorm, Weights, separate_windows
from omnizoo.plugin import ReferenceKernels, Rotation

WIDTH, HEADS, MLP_WIDTH, LENGTHS = 48, 3, 80, (5, 9)
spec = partial(BlockSpec, width=WIDTH, num_heads=HEADS, mlp_width=MLP_WIDTH, eps=1e-6)
INTERNVL = BlockNames(
    attention_norm="layernorm_before",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    qk_norms=("attention.q_norm", "attention.k_norm"),
    output="attention.projection_layer",
    mlp_norm="layernorm_after",
    layer_scales=("lambda_1", "lambda_2"),
)
GLM_OCR = BlockNames(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    qk_norms=("attn.q_norm", "attn.k_norm"),
    output="attn.proj",
    mlp_norm="norm2",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
)


class RandomState:
    """Gives a module random tensors, and is the source of their weights."""

    def __init__(self, module, kernels):
        torch.manual_seed(0)
        self.kernels, self.tensors = kernels, module.requires_grad_(False).state_dict()
        for tensor in self.tensors.values():
            tensor.normal_(std=1 if tensor.ndim == 1 else WIDTH**-0.5)

    def tensor(self, name, shape):
        return self.tensors[name].view(shape)

    def matrix(self, spec):
        return self.kernels.pack(torch.cat([self.tensor(name, shape) for name, shape in spec.shapes]))

    def update(self, module, outputs, inputs):
        return None


@pytest.fixture(params=[ReferenceKernels, CpuKernels])
def weights_of(request):
    return lambda module: Weights(RandomState(module, request.param()))


@pytest.mark.parametrize("large", [False, True], ids=["InternViT-300M", "InternViT-6B"])
def test_layer_scale_and_norms_over_the_width_are_internvls(weights_of, large):
    config = InternVLVisionConfig(
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        intermediate_size=MLP_WIDTH,
        use_qk_norm=large,
        attention_bias=not large,
        norm_type="rms_norm" if large else "layer_norm",
        attn_implementation="eager",
    )
    theirs, norm, qk_norm = InternVLVisionLayer(config), *((RMSNorm, "width") if large else (LayerNorm, None))
    ours = Block(
        weights_of(theirs), spec(activation="gelu", norm=norm, qk_norm=qk_norm, qkv_bias=not large, names=INTERNVL)
    )
    x = torch.randn(sum(LENGTHS), WIDTH)
    expected = torch.cat([theirs(piece[None])[0] for piece in x.split(LENGTHS)])
    torch.testing.assert_close(ours(x, separate_windows(LENGTHS)), expected, atol=1e-4, rtol=0)
    cache = torch.empty(2, LENGTHS[0], HEADS, WIDTH // HEADS)
    torch.testing.assert_close(ours.resume(x[: LENGTHS[0]], cache), expected[: LENGTHS[0]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("bias", [False, True])
def test_norms_by_head_come_before_the_rotation_as_in_glm_ocr(weights_of, bias):
    config = GlmOcrVisionConfig(
        hidden_size=WIDTH,
        num_heads=HEADS,
        intermediate_size=MLP_WIDTH,
        attention_bias=bias,
        rms_norm_eps=1e-6,
        attn_implementation="eager",
    )
    theirs, biases = GlmOcrVisionBlock(config), dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), bias)
    ours = Block(weights_of(theirs), spec(activation="silu", norm=RMSNorm, qk_norm="head", names=GLM_OCR, **biases))
    x, angles = torch.randn(sum(LENGTHS), WIDTH), torch.randn(sum(LENGTHS), WIDTH // HEADS // 2)
    doubled = angles.repeat(1, 2)
    expected = theirs(x, torch.tensor([0, *LENGTHS]).cumsum(0), position_embeddings=(doubled.cos(), doubled.sin()))
    rotation = Rotation(cos=angles.cos(), sin=angles.sin())
    torch.testing.assert_close(ours(x, separate_windows(LENGTHS), rotation), expected, atol=1e-4, rtol=0)


def test_a_norm_with_an_offset_is_gemmas(weights_of):
    theirs = Gemma3RMSNorm(WIDTH)
    ours, x = RMSNorm(weights_of(theirs), WIDTH, theirs.eps, offset=1.0), torch.randn(7, WIDTH)
    torch.testing.assert_close(ours(x), theirs(x))
