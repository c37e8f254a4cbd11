"""The memory plan: weights, working memory and the encoder cache, and the rest for keys and values."""

from collections.abc import Mapping
from dataclasses import dataclass

from omnizoo.engine_args import EngineArgs
from omnizoo.startup.cache_size import CacheCost, CacheSize
from omnizoo.startup.cross_cache import CrossCost
from omnizoo.startup.slots import SLOTS_PER_SEQUENCE
from omnizoo.startup.working_memory import MediaCost
from omnizoo.types import Kind

GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    total_bytes: int
    """What there was to plan with."""
    weight_bytes: int
    encoder_bytes: int
    """Working memory for the costliest piece of media."""
    media_bytes: int
    """For items that are being decoded and cut up. 0 on a GPU, where that happens on the host."""
    encoder_cache_bytes: int
    decoder_bytes: int
    """Working memory for the largest step."""
    kv_cache_bytes: int
    kv_cache_tokens: int
    max_model_len: int
    session_bytes: int = 0
    """What all open sessions together may hold between their calls. 0 on a GPU, if they hold it on the host."""
    request_bytes: int = 0
    """For bodies and downloads. 0 on a GPU."""
    runtime_bytes: int = 0
    """Libraries beyond PyTorch, the tokenizer and worker processes. On a GPU, what cuBLAS and CUDA graphs keep."""
    speech_bytes: int = 0
    adapter_bytes: int = 0
    state_bytes: int = 0
    """For the states of recurrent layers: three slots for each running sequence, and the rest for snapshots."""
    state_slots: int = 0
    window_cache_bytes: int = 0
    """The part of `kv_cache_bytes` for layers with a sliding window."""
    window_cache_tokens: int = 0
    """What these layers hold, in place of `kv_cache_tokens`."""
    cross_cache_bytes: int = 0
    cross_cache_items: int = 0
    """Cross attention's keys and values, and the number of items that they are for."""
    max_num_seqs: int = EngineArgs.max_num_seqs
    max_num_batched_tokens: int = EngineArgs.max_num_batched_tokens
    """These two as they were given, or chosen for the device."""

    def __str__(self) -> str:
        table = "\n".join(f"{name:<24}{size / GIB:8.2f} GiB" for name, size in parts_of(self).items() if size)
        notes, windows = f"{self.kv_cache_tokens:,} tokens", f"{self.window_cache_tokens:,} tokens in sliding windows"
        if self.window_cache_bytes == self.kv_cache_bytes:
            notes = windows
        elif self.window_cache_bytes:
            notes += f", and {windows}, which take {amount(self.window_cache_bytes)} of it"
        notes += f"; a request may have {self.max_model_len:,}"
        if self.state_slots:
            notes += f"; the states suffice for {max(self.state_slots // SLOTS_PER_SEQUENCE, 1):,} at once"
        if self.cross_cache_items:
            notes += f"; cross attention holds {self.cross_cache_items:,} items"
        steps = f"A step takes up to {self.max_num_batched_tokens:,} tokens of {self.max_num_seqs:,} sequences."
        return f"{table}  ({notes})\n{steps}"


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What the engine needs to keep to the plan."""

    encoder_step_cost: int
    items_at_once: int
    """The most that are being decoded and cut up, each by a thread, or wait for the encoder after that."""
    token_bytes: int
    """The decoder's working memory for each token of a step."""
    max_piece_costs: Mapping[Kind, int]
    """How far a request's own options may take a piece."""
    idle_feature_bytes: int
    session_bytes: int
    planned_span: int
    """The longest that sees ahead, in the costliest items."""
    max_span: int
    """How far a request's own options may take one."""
    cache: CacheCost
    cross: CrossCost
    warm_cache: CacheSize
    """Old prefixes are kept until the cache has grown to this size."""
    passing_tokens: int
    """Likewise, for pages that have merely passed through a window."""
    num_snapshots: int
    """And for recurrent states."""
    media_bytes: int
    request_bytes: int
    adapter_bytes: int
    """These three are the plan's, unless they lie outside it."""
    media_costs: Mapping[Kind, MediaCost]
    has_room_for_speech: bool


def cache_fields(cost: CacheCost, size: CacheSize) -> dict[str, int]:
    """For a `MemoryPlan`."""
    return {
        "kv_cache_bytes": cost.num_bytes(size),
        "kv_cache_tokens": size.tokens,
        "window_cache_bytes": size.window_tokens * cost.window_token_bytes,
        "window_cache_tokens": size.window_tokens,
    }


def parts_of(plan: MemoryPlan) -> dict[str, int]:
    return {
        "libraries and workers": plan.runtime_bytes,
        "weights": plan.weight_bytes,
        "speech weights": plan.speech_bytes,
        "adapters": plan.adapter_bytes,
        "bodies and downloads": plan.request_bytes,
        "encoder working memory": plan.encoder_bytes,
        "media being prepared": plan.media_bytes,
        "encoder cache": plan.encoder_cache_bytes,
        "sessions": plan.session_bytes,
        "decoder working memory": plan.decoder_bytes,
        "recurrent states": plan.state_bytes,
        "cross-attention cache": plan.cross_cache_bytes,
        "KV cache": plan.kv_cache_bytes,
    }


def amount(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB" if size >= 2**17 else f"{size} bytes"
