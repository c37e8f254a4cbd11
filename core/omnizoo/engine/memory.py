"""The memory plan: weights, working memory and the encoder cache, and the rest for keys and values."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from omnizoo.engine.machine import free_bytes
from omnizoo.engine.scheduler import SCORED_TOKENS_PER_STEP
from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import PAGE_SIZE
from omnizoo.log import logger
from omnizoo.model.backends import Precision
from omnizoo.model.model import Blueprint
from omnizoo.model.store import Inventory
from omnizoo.types import InputError, Kind

GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    weight_bytes: int
    encoder_bytes: int
    """Working memory for the costliest piece of media."""
    encoder_cache_bytes: int
    decoder_bytes: int
    """Working memory for the largest step."""
    kv_cache_bytes: int
    kv_cache_tokens: int
    max_model_len: int

    def __str__(self) -> str:
        rows = {
            "weights": self.weight_bytes,
            "encoder working memory": self.encoder_bytes,
            "encoder cache": self.encoder_cache_bytes,
            "decoder working memory": self.decoder_bytes,
            "KV cache": self.kv_cache_bytes,
        }
        table = "\n".join(f"{name:<24}{size / GIB:8.2f} GiB" for name, size in rows.items())
        return f"{table}  ({self.kv_cache_tokens:,} tokens; a request may have {self.max_model_len:,})"


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What the engine needs to keep to the plan."""

    encoder_step_cost: int
    idle_feature_bytes: int
    warm_kv_tokens: int
    """Old prefixes are kept until the cache has grown to this size."""


def plan_memory(
    args: EngineArgs, blueprint: Blueprint, precision: Precision, piece_costs: Mapping[Kind, int]
) -> tuple[MemoryPlan, Sizing]:
    """`piece_costs` has the costliest piece of each kind of media that is loaded."""
    spec, on_cpu = blueprint.family.decoder, precision.device.type == "cpu"
    value_bytes = precision.activations.itemsize
    length = args.max_model_len or spec.context_length
    if length > spec.context_length:
        raise InputError(f"max_model_len is {length}, but this model's context is {spec.context_length}. Lower it.")
    step_cost = 1024 if on_cpu else 16384
    weight_bytes = blueprint.weight_bytes(piece_costs, precision.matrices, precision.activations)
    encoder_bytes = value_bytes * max(
        (max(cost, step_cost) * _values_per_token(blueprint.encoders[kind]) for kind, cost in piece_costs.items()),
        default=0,
    )
    idle_bytes = int(args.mm_processor_cache_gb * GIB) if piece_costs else 0
    cache_bytes = max(idle_bytes, length * spec.hidden_size * value_bytes) if piece_costs else 0
    decoder_bytes = args.max_num_batched_tokens * (4 * spec.hidden_size + 3 * spec.mlp_size) * value_bytes
    decoder_bytes += (args.max_num_seqs + SCORED_TOKENS_PER_STEP) * spec.vocab_size * 4

    token_bytes = 2 * spec.num_layers * spec.num_kv_heads * spec.head_size * precision.kv_cache.itemsize
    total = int(free_bytes(precision.device) * args.gpu_memory_utilization)
    others = weight_bytes + encoder_bytes + cache_bytes + decoder_bytes
    most_pages = args.max_num_seqs * -(-length // PAGE_SIZE)
    num_pages = (args.kv_cache_memory_bytes or max(0, total - others)) // (token_bytes * PAGE_SIZE)
    warm_tokens = max(GIB // token_bytes, 8192) if on_cpu and not args.kv_cache_memory_bytes else num_pages * PAGE_SIZE
    tokens = min(num_pages, max(most_pages, warm_tokens // PAGE_SIZE)) * PAGE_SIZE
    if tokens < (args.max_model_len or PAGE_SIZE):
        cause = (
            f"kv_cache_memory_bytes={args.kv_cache_memory_bytes} holds"
            if args.kv_cache_memory_bytes
            else f"Of {total / GIB:.1f} GiB, weights and working memory take {others / GIB:.1f}; the rest holds"
        )
        raise InputError(
            f"{cause} keys and values for {tokens} tokens, but max_model_len is {length}. Lower max_model_len, "
            "limit_mm_per_prompt or the sizes in mm_processor_kwargs, or give the engine more memory."
        )
    if tokens < length:
        logger.warning("The KV cache holds %d tokens, so max_model_len is that instead of %d.", tokens, length)
    plan = MemoryPlan(
        weight_bytes=weight_bytes,
        encoder_bytes=encoder_bytes,
        encoder_cache_bytes=cache_bytes,
        decoder_bytes=decoder_bytes,
        kv_cache_bytes=tokens * token_bytes,
        kv_cache_tokens=tokens,
        max_model_len=min(length, tokens),
    )
    return plan, Sizing(encoder_step_cost=step_cost, idle_feature_bytes=idle_bytes, warm_kv_tokens=warm_tokens)


def _values_per_token(encoder: Inventory) -> int:
    """A block's peak: its input, the norm's output and the branch's, beside the widest product of the repeated ones."""
    shapes = Counter(encoder.shapes[name][:2] for name in encoder.packed)
    repeated = [shape for shape, count in shapes.items() if 2 * count >= max(shapes.values()) / 4] or [(0, 0)]
    width = min(min(shape) for shape in repeated)
    return 4 * width + max(4 * width, *(max(shape) for shape in repeated))
