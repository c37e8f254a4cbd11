# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Rotary positions, and writing the KV cache. A page holds `[kv_heads, PAGE_SIZE, head_size]`."""

import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import PAGE_SIZE, Rotation
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, power_of_two

PAGE = tl.constexpr(PAGE_SIZE)


def adjacent_heads(x: Tensor) -> Tensor:
    """`[tokens, heads, head_size]` in which only the tokens are strided."""
    return x if x.stride(1) == x.shape[2] else x.contiguous()


def rotate_(tiling: Tiling, x: Tensor, rotation: Rotation) -> None:
    tokens, heads, _ = x.shape
    pairs = rotation.cos.shape[1]
    rows = tiling.rows(tokens * heads, power_of_two(pairs))
    launch(
        _rotate, (count_tiles(tokens * heads, rows),),
        x, rotation.cos.contiguous(), rotation.sin.contiguous(), tokens, x.stride(0),
        HEAD_STRIDE=x.stride(1), HEADS=heads, PAIRS=pairs, IS_NEOX=rotation.style == "neox",
        ROWS=rows, COLUMNS=power_of_two(pairs),
    )  # fmt: skip


def write_cache(tiling: Tiling, keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
    keys, values = adjacent_heads(keys), adjacent_heads(values)
    tokens, heads, size = keys.shape
    rows = tiling.rows(tokens * heads, power_of_two(size))
    launch(
        _write, (count_tiles(tokens * heads, rows),),
        keys, values, slots, cache, tokens, keys.stride(0), values.stride(0), cache.stride(0),
        KV_HEADS=heads, SIZE=size, ROWS=rows, COLUMNS=power_of_two(size),
    )  # fmt: skip


def rotate_and_write(
    tiling: Tiling,
    qkv: Tensor,
    rotation: Rotation,
    slots: Tensor,
    cache: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
    is_gated: bool = False,
) -> Tensor:
    """Both in one launch, for contiguous `[tokens, heads + 2 * kv_heads, head_size]`. Returns the queries.

    `norms` are the weights of RMS norms that query heads and key heads pass first. If it `is_gated`, each query head
    is followed by one more, which is passed over.
    """
    tokens, stored_heads, size = qkv.shape
    kv_heads = cache.shape[2]
    queries = qkv.new_empty(tokens, (stored_heads - 2 * kv_heads) // (1 + is_gated), size)
    all_heads = queries.shape[1] + 2 * kv_heads
    rows = tiling.rows(tokens * all_heads, power_of_two(size))
    launch(
        _rotate_and_write, (count_tiles(tokens * all_heads, rows),),
        qkv, rotation.cos.contiguous(), rotation.sin.contiguous(), slots, queries, cache, tokens, cache.stride(0),
        *(norms or (qkv, qkv)), eps, IS_NORMED=norms is not None, IS_GATED=is_gated,
        HEADS=queries.shape[1], KV_HEADS=kv_heads, SIZE=size, PAIRS=rotation.cos.shape[1],
        IS_NEOX=rotation.style == "neox", ROWS=rows, COLUMNS=power_of_two(size), CHAINED=tiling.chains,
    )  # fmt: skip
    return queries


@jit()
def cache_offset(page, place, head, KV_HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Where a head's channels begin. One layer's keys may number more than 32 bits can count."""
    return ((page.to(tl.int64) * KV_HEADS + head) * PAGE + place) * SIZE


@jit()
def _norm_weights(query_norm, key_norm, is_query, channel, SIZE: tl.constexpr):
    of_queries = tl.load(query_norm + channel, channel < SIZE, 0.0).to(tl.float32)
    return tl.where(is_query, of_queries, tl.load(key_norm + channel, channel < SIZE, 0.0).to(tl.float32))


@jit("tokens")
def _rotate(
    x, cosines, sines, tokens, stride,
    HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr, IS_NEOX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // HEADS).to(tl.int64)
    pair = tl.arange(0, COLUMNS)[None, :]
    exists = (token < tokens) & (pair < PAIRS)
    cos = tl.load(cosines + token * PAIRS + pair, exists, 0.0)
    sin = tl.load(sines + token * PAIRS + pair, exists, 0.0)
    first = x + token * stride + row % HEADS * HEAD_STRIDE + (pair if IS_NEOX else 2 * pair)
    second = first + (PAIRS if IS_NEOX else 1)
    u = tl.load(first, exists, 0.0).to(tl.float32)
    v = tl.load(second, exists, 0.0).to(tl.float32)
    tl.debug_barrier()  # several threads may hold one value, and all must have read it before one overwrites it
    tl.store(first, u * cos - v * sin, exists)
    tl.store(second, v * cos + u * sin, exists)


@jit("slots", "tokens")
def _write(
    keys, values, slots, cache, tokens, key_stride, value_stride, values_offset: tl.int64,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // KV_HEADS).to(tl.int64)
    head = row % KV_HEADS
    channel = tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + token, token < tokens, -1)
    exists = (slot >= 0) & (channel < SIZE)
    target = cache + cache_offset(slot // PAGE, slot % PAGE, head, KV_HEADS, SIZE) + channel
    tl.store(target, tl.load(keys + token * key_stride + head * SIZE + channel, exists), exists)
    tl.store(target + values_offset, tl.load(values + token * value_stride + head * SIZE + channel, exists), exists)


@jit("cosines", "sines", "slots", "tokens")
def _rotate_and_write(
    qkv, cosines, sines, slots, queries, cache, tokens, values_offset: tl.int64,
    query_norm, key_norm, eps, IS_NORMED: tl.constexpr, IS_GATED: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, IS_NEOX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // (HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = row % (HEADS + 2 * KV_HEADS)
    channel = tl.arange(0, COLUMNS)[None, :]
    exists = (token < tokens) & (channel < SIZE)
    is_value = head >= HEADS + KV_HEADS
    if IS_NEOX:
        is_first = channel < PAIRS
        pair = tl.where(is_first, channel, channel - PAIRS)
        partner = tl.where(is_first, channel + PAIRS, channel - PAIRS)
    else:
        is_first = channel % 2 == 0
        pair = channel // 2
        partner = channel ^ 1
    turns = exists & (head < HEADS + KV_HEADS) & (channel < 2 * PAIRS)
    cos = tl.load(cosines + token * PAIRS + pair, turns, 1.0)
    sin = tl.load(sines + token * PAIRS + pair, turns, 0.0)
    source = qkv + row.to(tl.int64) * SIZE
    if IS_GATED:
        source += (token * HEADS + tl.minimum(head, HEADS)) * SIZE
    x = tl.load(source + channel, exists, 0.0).to(tl.float32)
    other = tl.load(source + partner, turns, 0.0).to(tl.float32)
    if IS_NORMED:
        scale = 1.0 / tl.sqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x = tl.where(is_value, x, x * scale * _norm_weights(query_norm, key_norm, head < HEADS, channel, SIZE))
        other *= scale * _norm_weights(query_norm, key_norm, head < HEADS, partner, SIZE)
    x = x * cos + other * tl.where(is_first, -sin, sin)
    tl.store(queries + (token * HEADS + head) * SIZE + channel, x, exists & (head < HEADS))

    slot = tl.load(slots + token, (token < tokens) & (head >= HEADS), -1)
    offset = cache_offset(slot // PAGE, slot % PAGE, (head - HEADS) % KV_HEADS, KV_HEADS, SIZE)
    offset += tl.where(is_value, values_offset, 0)
    tl.store(cache + offset + channel, x, exists & (slot >= 0))
