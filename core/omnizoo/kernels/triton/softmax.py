# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Attention for one tile of queries, over one block of keys at a time, with a running softmax.

A tile's sides are powers of two. So that a head of 72 or 80 channels costs 80 and not 128, it is held as a FRONT of 64
and a BACK of 16. A BACK of 0 means that the front holds it all.
"""

import triton.language as tl

from omnizoo.kernels.triton.heads import PAGE, cache_offset
from omnizoo.kernels.triton.launching import jit, loop
from omnizoo.kernels.triton.tiling import dot_side

_LOG2_E = tl.constexpr(1.4426950408889634)  # for exp2
LOWEST = tl.constexpr(-(2.0**100))
"""The score of no key. It is finite, since infinity less infinity is NaN."""


def head_parts(size: int) -> dict[str, int]:
    whole = dot_side(size)
    front, back = whole // 2, dot_side(size - whole // 2)
    return {"SIZE": size, "FRONT": front, "BACK": back} if back < front else {"SIZE": size, "FRONT": whole, "BACK": 0}


@jit()
def _tanh(x):
    """Near zero the exponentials would cancel, so the Taylor series takes over."""
    square, decay = x * x, tl.exp(-2.0 * tl.abs(x))
    near = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, near, tl.where(x < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay))


@jit()
def attend(
    queries, results, is_query, first_keys, last_keys, seen_by_all, keys, values, key_stride, value_stride, pages,
    kv_head, start, stop, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """Attend to keys `start:stop`, and return log2 of each row's softmax denominator.

    A row sees from its first key, unless those are None, to its last, which is at least `seen_by_all - 1`.
    `queries` and `results` point at each row's channels. Keys are found through `pages`, or if that is None by the
    strides. No other key is read, for it may be NaN. A row that sees no key gets zeros. CAP is the soft cap, or None.
    """
    front = tl.arange(0, FRONT)[None, :]
    query_front = tl.load(queries[:, None] + front, is_query[:, None] & (front < SIZE), 0.0)
    sum_front = tl.full((ROWS, FRONT), 0.0, tl.float32)
    if BACK > 0:
        back = FRONT + tl.arange(0, BACK)[None, :]
        query_back = tl.load(queries[:, None] + back, is_query[:, None] & (back < SIZE), 0.0)
        sum_back = tl.full((ROWS, BACK), 0.0, tl.float32)
    highest = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    FACTOR: tl.constexpr = _LOG2_E * (SCALE if CAP is None else CAP)

    for block in loop(start, stop, KEYS):
        key = block + tl.arange(0, KEYS)
        is_key = key < stop
        if pages is not None:
            page = tl.load(pages + key // PAGE, is_key, 0)
            key_offset = cache_offset(page, key % PAGE, kv_head, KV_HEADS, SIZE)[:, None]
            value_offset = key_offset
        else:
            key_offset = key.to(tl.int64)[:, None] * key_stride + kv_head * SIZE
            value_offset = key.to(tl.int64)[:, None] * value_stride + kv_head * SIZE
        in_front = is_key[:, None] & (front < SIZE)
        key_front = tl.load(keys + key_offset + front, in_front, 0.0).to(query_front.dtype)
        scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
        if BACK > 0:
            in_back = is_key[:, None] & (back < SIZE)
            key_back = tl.load(keys + key_offset + back, in_back, 0.0).to(query_front.dtype)
            scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
        if CAP is not None:
            scores = _tanh(scores * (SCALE / CAP))
        if first_keys is not None:
            scores = tl.where(key[None, :] >= first_keys[:, None], scores, float("-inf"))
        if block + KEYS > seen_by_all:
            scores = tl.where(key[None, :] <= last_keys[:, None], scores, float("-inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1) * FACTOR)
        decay = tl.exp2(highest - new_highest)
        weights = tl.exp2(scores * FACTOR - new_highest[:, None])
        total = total * decay + tl.sum(weights, 1)
        highest = new_highest
        shares = weights.to(query_front.dtype)
        value_front = tl.load(values + value_offset + front, in_front, 0.0).to(query_front.dtype)
        sum_front = tl.dot(shares, value_front, sum_front * decay[:, None], input_precision="ieee")
        if BACK > 0:
            value_back = tl.load(values + value_offset + back, in_back, 0.0).to(query_front.dtype)
            sum_back = tl.dot(shares, value_back, sum_back * decay[:, None], input_precision="ieee")

    total = tl.where(total == 0.0, 1.0, total)
    tl.store(results[:, None] + front, sum_front / total[:, None], is_query[:, None] & (front < SIZE))
    if BACK > 0:
        tl.store(results[:, None] + back, sum_back / total[:, None], is_query[:, None] & (back < SIZE))
    return highest + tl.log2(total)
