"""Random inputs for the kernel tests."""

from dataclasses import replace
from itertools import accumulate
from typing import get_args

import torch

from omnizoo.kernels import PAGE_SIZE, Activation, DeltaRule, ExpertWeights, PagedBatch, Rotation
from omnizoo.kernels.fusing import DecoderWeights, FusedAttention, FusedGatedMLP, FusedHead, LayerWeights, Projection

ACTIVATIONS = get_args(Activation)
FORMATS = [torch.float32, torch.float16, torch.bfloat16]


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def strided(num_rows, *shape):
    """Random rows with NaN on both sides, as a slice of a fused projection would have other values."""
    values = torch.randn(num_rows, *shape)
    padded = torch.nn.functional.pad(values.flatten(1), (3, 2), value=torch.nan)
    return padded[:, 3:-2].unflatten(1, shape)


def random_weight(num_outputs, num_inputs, dtype=torch.bfloat16):
    return (torch.randn(num_outputs, num_inputs) * num_inputs**-0.5).to(dtype)


def random_rotation(num_tokens, num_pairs, style="neox"):
    angles = 7 * torch.rand(num_tokens, num_pairs)
    return Rotation(cos=angles.cos(), sin=angles.sin(), style=style)


def random_rule(num_key_heads=2, num_value_heads=4, key_size=32, value_size=16, num_taps=4):
    return DeltaRule(
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_size=key_size,
        value_size=value_size,
        convolution=torch.randn(num_taps, 2 * num_key_heads * key_size + num_value_heads * value_size),
        decay_rates=torch.rand(num_value_heads) / 2,
        decay_biases=torch.randn(num_value_heads),
        norm=torch.rand(value_size) + 0.5,
        norm_eps=1e-3,
    )


def random_rule_inputs(rule, num_tokens):
    width = rule.num_channels + rule.num_value_heads * rule.value_size
    return strided(num_tokens, width), strided(num_tokens, 2 * rule.num_value_heads)


def random_experts(kernels, count=7, hidden_size=52, width=19, dtype=torch.bfloat16, quantization=None, **options):
    """With the same weights for every back end."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        gate_up, down = (
            [kernels.pack(random_weight(*shape, dtype), quantization) for _ in range(count)]
            for shape in [(2 * width, hidden_size), (hidden_size, width)]
        )
    return ExpertWeights(
        gate_up=gate_up, down=down, **{"activation": "silu", "num_taken": 3, "renormalizes": True, **options}
    )


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


class Sequences:
    """Sequences that grow in shuffled pages."""

    def __init__(self, num_sequences, max_length):
        self.num_pages = num_sequences * -(-max_length // PAGE_SIZE)
        self.page_table = torch.randperm(self.num_pages, dtype=torch.int32).view(num_sequences, -1)
        self.lengths = [0] * num_sequences

    def new_cache(self, kernels, num_layers, num_kv_heads, head_size, dtype=torch.float32):
        return kernels.allocate_cache(num_layers, self.num_pages, num_kv_heads, head_size, dtype).fill_(torch.nan)

    def feed(self, counts):
        """The batch that adds `counts[s]` tokens to sequence s. Sequences that get none are left out."""
        fed = [sequence for sequence, count in enumerate(counts) if count]
        slots = []
        for sequence in fed:
            tokens = self.lengths[sequence] + torch.arange(counts[sequence])
            slots += (self.page_table[sequence, tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE).tolist()
            self.lengths[sequence] += counts[sequence]
        return PagedBatch(
            query_starts=int32([0, *accumulate(counts[sequence] for sequence in fed)]),
            lengths=int32([self.lengths[sequence] for sequence in fed]),
            page_table=self.page_table[fed],
            slots=int32(slots),
        )


def with_window_pages(batch, num_pages):
    """Layers with a window get the same pages from the other end."""
    slots = (num_pages - 1 - batch.slots // PAGE_SIZE) * PAGE_SIZE + batch.slots % PAGE_SIZE
    return replace(batch, window_page_table=num_pages - 1 - batch.page_table, window_slots=slots)


def with_horizons(batch, spans):
    """Tokens within one of these ranges of positions see to its end, or to that of their chunk."""
    horizons = [
        min(length, max([position + 1, *(stop for start, stop in spans if start <= position)]))
        for length, count in zip(batch.lengths.tolist(), batch.query_starts.diff().tolist(), strict=True)
        for position in range(length - count, length)
    ]
    return replace(batch, horizons=int32(horizons))


class RecurrentSequences(Sequences):
    """Each also takes turns between two slots of state."""

    def __init__(self, num_sequences, max_length):
        super().__init__(num_sequences, max_length)
        self.sources = [-1] * num_sequences

    def new_states(self, rule):
        return torch.full((2 * len(self.sources), rule.state_size), torch.nan)

    def feed(self, counts):
        sources, targets = [], []
        for sequence, count in enumerate(counts):
            if count:
                sources.append(self.sources[sequence])
                self.sources[sequence] = 2 * sequence + (sources[-1] == 2 * sequence)
                targets += [-1] * (count - 1) + [self.sources[sequence]]
        return replace(super().feed(counts), state_sources=int32(sources), state_targets=int32(targets))


def random_decoder(
    kernels,
    hidden_size=52,
    mlp_size=70,
    heads=(6, 2, 20),
    dtype=torch.bfloat16,
    biased=True,
    quantization=None,
    **options,
):
    """Two layers, with the same weights for every back end."""
    num_heads, num_kv_heads, head_size = heads

    def projection(num_outputs, num_inputs):
        matrix = kernels.pack(random_weight(num_outputs, num_inputs, dtype), quantization)
        return Projection(matrix=matrix, bias=torch.randn(num_outputs) if biased else None)

    def layer():
        return LayerWeights(
            attention_norm=torch.rand(hidden_size) + 0.5,
            qkv=projection((num_heads + 2 * num_kv_heads) * head_size, hidden_size),
            output=projection(hidden_size, num_heads * head_size),
            mlp_norm=torch.rand(hidden_size) + 0.5,
            gate_up=projection(2 * mlp_size, hidden_size),
            down=projection(hidden_size, mlp_size),
        )

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return DecoderWeights(
            layers=[layer(), layer()],
            final_norm=torch.rand(hidden_size) + 0.5,
            head=projection(101, hidden_size),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            **{"norm_eps": 1e-5, "activation": "silu", **options},
        )


def fused(kernels, weights):
    """These dense layers, as a list of blocks."""
    common = {"norm_eps": weights.norm_eps, "scale": weights.branch_scale}
    heads = {name: getattr(weights, name) for name in ("num_heads", "num_kv_heads", "head_size")}
    blocks = []
    for layer in weights.layers:
        mixer = {"norm": layer.attention_norm, "qkv": layer.qkv, "output": layer.output, "head_norms": layer.head_norms}
        mlp = {"norm": layer.mlp_norm, "gate_up": layer.gate_up, "down": layer.down, "activation": weights.activation}
        blocks += [FusedAttention(**mixer, **heads, **common), FusedGatedMLP(**mlp, **common)]
    return kernels.fuse_blocks(
        blocks, FusedHead(norm=weights.final_norm, norm_eps=weights.norm_eps, output=weights.head)
    )


def random_heads(num_tokens, head_size):
    """Queries, keys and values."""
    return [strided(num_tokens, num_heads, head_size) for num_heads in (4, 2, 2)]


def int8_attention_error(queries, keys, values):
    """A bound on the root mean square error of one head's result, for inputs that are roughly normal.

    Steps are about 3 / 127 of a deviation. Scores, weights and values each add some of that, and the worst of many
    heads has about twice the sum.
    """
    step = 3 / 127
    return 2 * step / 12**0.5 * (2**0.5 * queries.std() * keys.std() + 2) * values.std()
