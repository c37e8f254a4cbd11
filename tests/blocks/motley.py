"""One model with a little of everything, twice: as a list of blocks, and as a decoder module."""

from dataclasses import dataclass
from functools import partial

import torch

from omnizoo.layers import Linear, RMSNorm
from omnizoo.plugin import (
    Attention,
    AttentionRule,
    Branch,
    DecoderSpec,
    Experts,
    Family,
    ModuleState,
    Norm,
    PluginInfo,
    PromptFormat,
    Recurrent,
    Rotary,
    StackedExperts,
    hookimpl,
)

HIDDEN, EPS = 32, 1e-6
NORM = Norm("norm", EPS)
EXPERTS = {"num_experts": 4, "num_taken": 2, "width": 24}
NEAR = {"num_heads": 4, "num_kv_heads": 2, "head_size": 8, "rotary": Rotary.plain(4, 50.0)}
ATTENTIONS = {
    0: Attention(norm=NORM, **NEAR, rule=AttentionRule(window=11)),
    2: Attention(norm=NORM, num_heads=3, num_kv_heads=1, head_size=16, rule=AttentionRule(scale=0.5, soft_cap=2.0)),
    3: Attention(norm=NORM, **NEAR, rule=AttentionRule(window=11, scale=1.0), shares_layer=0),
}


def moving_average(decays, x, state):
    """It overwrites its state, and never forgets a token."""
    rates = decays.sigmoid()
    return torch.stack([state.mul_(rates).add_(row * (1 - rates)).clone() for row in x.unbind(1)], dim=1), state


@dataclass(frozen=True, kw_only=True)
class Average(Branch):
    states = (Recurrent(HIDDEN),)

    def load(self, weights, hidden_size):
        return {**super().load(weights, hidden_size), "decays": weights.tensor("average.weight", HIDDEN)}

    def branch(self, modules, x, step, cache):
        return step.scan(partial(moving_average, modules["decays"]), x, cache[0])


class Module:
    def __init__(self, spec, weights):
        layers = [weights / "model.layers" / index for index in range(4)]
        self.kernels, self.norms = weights.kernels, [RMSNorm(layer / "norm", HIDDEN, EPS) for layer in layers]
        self.inputs, self.outputs = {}, {}
        for index, sizes in ATTENTIONS.items():
            own, width = layers[index] / "self_attn", sizes.num_heads * sizes.head_size
            widths = {"q": width} | dict.fromkeys("kv" if index < 3 else "", sizes.num_kv_heads * sizes.head_size)
            self.inputs[index] = [Linear(own / f"{name}_proj", HIDDEN, n, bias=False) for name, n in widths.items()]
            self.outputs[index] = Linear(own / "o_proj", width, HIDDEN, bias=False)
        self.decays = layers[1].tensor("average.weight", HIDDEN)
        self.experts_norm = RMSNorm(layers[1] / "mlp_norm", HIDDEN, EPS)
        self.router = Linear(layers[1] / "mlp.gate", HIDDEN, EXPERTS["num_experts"], bias=False)
        self.experts = StackedExperts(name="mlp.experts", **EXPERTS).load(layers[1], HIDDEN)
        self.norm = RMSNorm(weights / "model.norm", HIDDEN, EPS)
        self.head = Linear(weights / "lm_head", HIDDEN, spec.vocab_size, bias=False)

    def __call__(self, x, step):
        x = self.attend(0, x, step)
        x = x + step.scan(1, partial(moving_average, self.decays), self.norms[1](x))
        normed = self.experts_norm(x)
        x = x + self.experts(normed, self.router(normed))
        return self.attend(3, self.attend(2, x, step), step)

    def attend(self, layer, x, step):
        normed = self.norms[layer](x)
        heads = [linear(normed).view(len(x), -1, ATTENTIONS[layer].head_size) for linear in self.inputs[layer]]
        for own in heads[:2]:
            self.kernels.rotate_(own, step.rotation_of(layer))
        return self.outputs[layer](step.attend(layer, *[*heads, None, None][:3]), residual=x)

    def logits(self, x):
        return self.head(self.norm(x))


@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 1), models=("Motley",))


@hookimpl
def omnizoo_family(checkpoint):
    if checkpoint.model_type != "motley":
        return None
    is_module = checkpoint.config.get("is_module")
    mixer = ModuleState(num_values=HIDDEN) if is_module else Average(norm=NORM)
    experts = Experts(norm=Norm("mlp_norm", EPS), **EXPERTS)
    layers = (ATTENTIONS[0],), (mixer, experts), (ATTENTIONS[2],), (ATTENTIONS[3],)
    spec = DecoderSpec.from_config(checkpoint.config, layers=layers)
    module = partial(Module, spec) if is_module else None
    return Family(
        name="Motley", decoder=spec, decoder_module=module, modalities=[], prompt_format=PromptFormat(checkpoint)
    )
