# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Choosing every row's token in one launch, a program for each row, without sorting a vocabulary.

Tokens are ordered by a key: the distance below the largest logit, then the id. A token's mass is its weight as an
integer, so that sums are exact in any order. Top-k, top-p and the draw each ask at which token a running sum reaches a
target. Passes over the row halve a range of keys until few tokens are left in it, and only those are ranked. Usually
the first range, around the likeliest tokens, answers all three.
"""

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.triton.launching import jit, launch, loop

_LANES, _MOST_RANKED, _WARPS = 8192, 512, 16
_WHOLE = tl.constexpr(2**42)
"""The likeliest token's mass."""
_MASSLESS = tl.constexpr(30.0)
"""So many temperatures below it, a mass rounds to 0."""
_NEVER = tl.constexpr(2**63 - 1)
_INFINITY = tl.constexpr(float("inf"))


def choose_tokens(logits: Tensor, settings: Tensor, penalties: Tensor) -> Tensor:
    count = settings.shape[0]
    results = logits.new_empty((2, count), dtype=torch.int64)
    ranked = logits.new_empty((count, _MOST_RANKED), dtype=torch.int64)
    launch(
        _choose_tokens, (count,), logits, settings, penalties, results, ranked, logits.shape[1],
        LANES=_LANES, MOST=_MOST_RANKED, num_warps=_WARPS,
    )  # fmt: skip
    return results


@jit()
def _choose_tokens(logits, settings, penalties, results, ranked, size, LANES: tl.constexpr, MOST: tl.constexpr):
    index = tl.program_id(0)
    settings += index * 8
    place, draw, slot = tl.load(settings).to(tl.int64), tl.load(settings + 1), tl.load(settings + 2).to(tl.int64)
    repetition, temperature = tl.load(settings + 3).to(tl.float32), tl.load(settings + 4).to(tl.float32)
    min_p, top_k, top_p = tl.load(settings + 5).to(tl.float32), tl.load(settings + 6), tl.load(settings + 7)
    logits += place * size
    best, token, largest_given = _penalize(logits, penalties + slot * size, slot >= 0, repetition, size, LANES)
    largest = tl.max(best)
    fault = tl.where(tl.abs(largest_given) == _INFINITY, 1, tl.where(tl.abs(largest) == _INFINITY, 2, 0))
    if (temperature > 0) & (fault == 0):
        tl.debug_barrier()  # the penalised logits are read again
        row = logits, size, largest, temperature, min_p
        if (top_k < size) | (top_p < 1):
            token = _draw_by_rank(row, best, top_k.to(tl.int32), top_p, draw, ranked + index * MOST, LANES, MOST)
        else:
            token = _draw_by_id(row, draw, LANES)
    tl.store(results + index, token)
    tl.store(results + tl.num_programs(0) + index, fault)


@jit()
def _penalize(logits, penalties, is_penalized, repetition, size, LANES: tl.constexpr):
    """In place. Returns each lane's largest logit, the likeliest token, and the largest logit before the penalties."""
    best = tl.full([LANES], -_INFINITY, tl.float32)
    best_given, best_tokens = best, tl.zeros([LANES], tl.int32)
    for start in loop(0, size, LANES):
        tokens = start + tl.arange(0, LANES)
        x = tl.load(logits + tokens, tokens < size, -_INFINITY)
        added = tl.load(penalties + tokens, (tokens < size) & is_penalized, _INFINITY)
        best_given = tl.maximum(best_given, tl.where(x == x, x, _INFINITY))
        if is_penalized:
            is_seen = added != _INFINITY
            x = tl.where(is_seen, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
            x += tl.where(is_seen, added, 0.0)
            tl.store(logits + tokens, x, is_seen)
        x = tl.where(x == x, x, _INFINITY)
        best_tokens = tl.where(x > best, tokens, best_tokens)
        best = tl.maximum(best, x)
    return best, tl.min(tl.where(best == tl.max(best), best_tokens, size)), tl.max(best_given)


@jit()
def _draw_by_id(row, draw, LANES: tl.constexpr):
    _, total = _measure(row, _NEVER, LANES)
    left, start, passed = _drawn(total, draw), tl.full([], -LANES, tl.int32), tl.zeros([], tl.int64)
    while (passed < left) & (start < row[1]):
        left -= passed
        start += LANES
        passed = tl.sum(_masses(row, _keys(row, start, LANES)))
    return start + tl.sum((tl.cumsum(_masses(row, _keys(row, start, LANES)), 0) < left).to(tl.int32))


@jit()
def _draw_by_rank(row, best, top_k, top_p, draw, ranked, LANES: tl.constexpr, MOST: tl.constexpr):
    _, _, largest, temperature, _ = row
    massless = (temperature * _MASSLESS).to(tl.int32, bitcast=True).to(tl.int64) << 32
    num_head = tl.minimum(top_k, MOST * 3 // 4)  # with room for those that share a lane
    head = tl.minimum(_key_after(largest - best, num_head), massless)
    end = tl.where(num_head == top_k, head, massless)
    num_tokens, total = _measure(row, end, LANES)
    # The ranked tokens, with the count and the mass up to and including each. None is ranked yet.
    keys = tl.full([MOST], _NEVER, tl.int64)
    counts, masses = tl.zeros([MOST], tl.int64), tl.zeros([MOST], tl.int64)
    mass_before, key = total, end
    for question in loop(tl.where(top_k < num_tokens, 0, 1), 3):
        nucleus = tl.minimum(tl.maximum(tl.ceil(total.to(tl.float64) * top_p).to(tl.int64), 1), total)
        target = tl.where(question == 0, top_k, tl.where(question == 1, nucleus, _drawn(total, draw)))
        if (target <= mass_before) | (target > tl.max(masses)):
            low, high, count_before, mass_before = _narrow(
                row, target, question == 0, head, end, num_tokens, LANES, MOST
            )
            keys, counts, masses = _rank(row, low, high, count_before, mass_before, ranked, LANES, MOST)
        is_reached = tl.where(question == 0, counts, masses) >= target
        key, total = tl.min(tl.where(is_reached, keys, _NEVER)), tl.min(tl.where(is_reached, masses, _NEVER))
    return key.to(tl.int32)


@jit()
def _drawn(total, draw):
    """The running sum that the drawn token is the first to reach."""
    return tl.minimum((total.to(tl.float64) * draw).to(tl.int64) + 1, total)


@jit()
def _key_after(distances, count):
    """One that at least `count` of these distances come before, and hardly more."""
    bits, found = distances.to(tl.int32, bitcast=True), tl.zeros([], tl.int32)
    for shift in loop(30, 11, -1):
        tried = found | 1 << shift
        found = tl.where(tl.sum((bits < tried).to(tl.int32)) < count, tried, found)
    return (found | 0xFFF).to(tl.int64) << 32 | 0xFFFFFFFF


@jit()
def _narrow(row, target, is_count, tried, high, count_to_high, LANES: tl.constexpr, MOST: tl.constexpr):
    """A range of few keys in which the target is reached, and the count and mass before it."""
    low, count_before, mass_before = tl.zeros([], tl.int64), tl.zeros([], tl.int32), tl.zeros([], tl.int64)
    while (count_to_high - count_before > MOST) & (high - low > 1):
        count, mass = _measure(row, tried, LANES)
        if tl.where(is_count, count, mass) >= target:
            high, count_to_high = tried, count
        else:
            low, count_before, mass_before = tried, count, mass
        tried = low + (high - low) // 2
    return low, high, count_before, mass_before


@jit()
def _measure(row, high, LANES: tl.constexpr):
    """The count and mass of the tokens before this key."""
    counts, masses = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int64)
    for start in loop(0, row[1], LANES):
        keys = _keys(row, start, LANES)
        counts += (keys < high).to(tl.int32)
        masses += tl.where(keys < high, _masses(row, keys), 0)
    return tl.sum(counts), tl.sum(masses)


@jit()
def _rank(row, low, high, count_before, mass_before, ranked, LANES: tl.constexpr, MOST: tl.constexpr):
    """The keys in a range, in any order, with their running counts and masses. Places left over have sums of 0."""
    count = tl.zeros([], tl.int32)
    for start in loop(0, row[1], LANES):
        found = _keys(row, start, LANES)
        is_inside = (low <= found) & (found < high)
        tl.store(ranked + count + tl.cumsum(is_inside.to(tl.int32), 0) - 1, found, is_inside)
        count += tl.sum(is_inside.to(tl.int32))
    tl.debug_barrier()
    exists = tl.arange(0, MOST) < count
    keys = tl.load(ranked + tl.arange(0, MOST), exists, 0)
    counts, masses = tl.zeros([MOST], tl.int64) + count_before, tl.zeros([MOST], tl.int64) + mass_before
    for start in loop(0, count, 16):
        places = start + tl.arange(0, 16)
        others = tl.load(ranked + places, places < count, _NEVER)
        is_earlier = others[:, None] <= keys[None, :]
        counts += tl.sum(is_earlier.to(tl.int32), 0)
        masses += tl.sum(tl.where(is_earlier, _masses(row, others)[:, None], 0), 0)
    tl.debug_barrier()
    return keys, tl.where(exists, counts, 0), tl.where(exists, masses, 0)


@jit()
def _keys(row, start, LANES: tl.constexpr):
    """The bits of floats without a sign are ordered as their values are."""
    logits, size, largest, _, _ = row
    tokens = tl.multiple_of(start, LANES) + tl.arange(0, LANES)
    distances = tl.abs(largest - tl.load(logits + tokens, tokens < size, -_INFINITY))
    return distances.to(tl.int32, bitcast=True).to(tl.int64) << 32 | tokens


@jit()
def _masses(row, keys):
    _, _, _, temperature, min_p = row
    distances = tl.minimum((keys >> 32).to(tl.int32).to(tl.float32, bitcast=True), temperature * _MASSLESS)
    weights = tl.exp(-tl.div_rn(distances, temperature))
    return (tl.where(weights >= min_p, weights, 0.0) * _WHOLE).to(tl.int64)
