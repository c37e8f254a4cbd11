# mypy: disable-error-code="import-untyped, no-untyped-def"
"""The gated delta rule. A slot holds `[value heads, key_size, value_size]` and then `[taps - 1, channels]`.

A decode step is one launch. Longer sequences go a chunk of tokens at a time, by matrix products. Let S be the state
before a chunk, d[i] the decay from there through token i, and D[i, j] that from after token j through token i. What
token i writes is u[i] = strength[i] * (v[i] - d[i] k[i] S - sum over j < i of D[i, j] (k[i] . k[j]) u[j]). That is a
triangular system whose matrix does not involve S, so all chunks invert theirs at once, and only S is carried in turn.

As in attention, the operands of those products have the activations' type. States and sums are float32.
"""

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.delta_rule import UNIT_EPS
from omnizoo.kernels.interface import DeltaRule, PagedBatch
from omnizoo.kernels.triton.launching import jit, launch, loop, take_turn
from omnizoo.kernels.triton.rows import activated
from omnizoo.kernels.triton.segments import count_segment_tiles, find_segment
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, dot_side

_UNIT_EPS = tl.constexpr(UNIT_EPS)


def run_delta_rule(
    tiling: Tiling, x: Tensor, gates: Tensor, rule: DeltaRule, batch: PagedBatch, states: Tensor
) -> Tensor:
    assert batch.state_sources is not None and batch.state_targets is not None
    tokens, sequences, heads = len(x), len(batch.lengths), rule.num_value_heads
    keys, values, eps = dot_side(rule.key_size), dot_side(rule.value_size), float(rule.norm_eps)
    inputs = (x, gates, x.stride(0), gates.stride(0), rule.convolution, rule.decay_rates, rule.decay_biases)
    slots = (states, batch.state_sources, batch.state_targets, states.stride(0))
    sizes = {"KEY_HEADS": rule.num_key_heads, "HEADS": heads, "KEY_SIZE": rule.key_size, "VALUE_SIZE": rule.value_size}
    result = x.new_empty(tokens, heads * rule.value_size)
    warps = 8 if keys * values > 4096 else 4  # for programs that hold whole heads, which must stay in registers
    if tokens == sequences:
        launch(
            _step, (sequences, heads), *inputs, *slots, rule.norm, eps, result, **sizes,
            TAPS=len(rule.convolution), KEYS=keys, VALUES=values, num_warps=warps, CHAINED=tiling.chains,
        )  # fmt: skip
        return result

    tile = tiling.delta_rule(tokens, rule.value_size, x.dtype)
    convolved, outputs = x.new_empty(tokens, rule.num_channels), torch.empty_like(result)
    writers, readers = (x.new_empty(tokens, heads, tile.rows) for _ in range(2))
    # Their differences are wanted, and a head that forgets quickly makes the sums large.
    log_decays = x.new_empty(tokens, heads, dtype=torch.float64)
    chunks = (batch.query_starts, convolved, writers, readers, log_decays)
    launch(
        _prepare_chunks, (count_segment_tiles(tokens, sequences, tile.rows), heads),
        *inputs, *slots, *chunks, sequences, **sizes, TAPS=len(rule.convolution), KEYS=keys, VALUES=values,
        ROWS=tile.rows, LEVELS=tile.rows.bit_length() - 1, num_warps=warps,
    )  # fmt: skip
    launch(
        _scan_chunks, (sequences, heads, count_tiles(rule.value_size, tile.columns)),
        *slots, *chunks, outputs, **sizes, KEYS=keys, COLUMNS=tile.columns, ROWS=tile.rows,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    rows = tiling.rows(tokens * heads, values)
    launch(
        _gate_heads, (count_tiles(tokens * heads, rows),),
        outputs, x[:, rule.num_channels :], rule.norm, eps, result, tokens, x.stride(0),
        HEADS=heads, VALUE_SIZE=rule.value_size, VALUES=values, ROWS=rows,
    )  # fmt: skip
    return result


@jit()
def _convolve(
    inputs, stride, taps, earlier, has_earlier, kept, is_kept, place, exists, channel,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One head from `channel` on, for the tokens at `place` in a sequence's `inputs`.

    The inputs before those lie in the slot at `earlier`. Those that the next token needs go to the slots at `kept`.
    """
    column = tl.arange(0, COLUMNS)[None, :]
    in_head = column < SIZE
    column += channel
    exists &= in_head
    total = 0.0
    for tap in tl.static_range(TAPS):
        seen = place + (tap + 1 - TAPS)
        x = tl.load(inputs + seen.to(tl.int64) * stride + column, exists & (seen >= 0), 0.0).to(tl.float32)
        if tap < TAPS - 1:
            x += tl.load(earlier + (place + tap) * CHANNELS + column, exists & (seen < 0) & has_earlier, 0.0)
        if tap > 0:
            tl.store(kept + (tap - 1) * CHANNELS + column, x, exists & is_kept)
        total += x * tl.load(taps + tap * CHANNELS + column, in_head, 0.0)
    return activated(total, "silu")


@jit()
def _heads(
    inputs, stride, taps, states, source, target, slot_stride, place, exists, head,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """A value head's queries, keys and values, a row for each token. `target`, `place` and `exists` are columns."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    earlier = states + source.to(tl.int64) * slot_stride + HEADS * KEY_SIZE * VALUE_SIZE
    kept = states + target.to(tl.int64) * slot_stride + HEADS * KEY_SIZE * VALUE_SIZE
    keeps_keys = (target >= 0) & (head % (HEADS // KEY_HEADS) == 0)
    channel = head // (HEADS // KEY_HEADS) * KEY_SIZE
    query = _convolve(
        inputs, stride, taps, earlier, source >= 0, kept, keeps_keys, place, exists,
        channel, CHANNELS, TAPS, KEY_SIZE, KEYS,
    )  # fmt: skip
    key = _convolve(
        inputs, stride, taps, earlier, source >= 0, kept, keeps_keys, place, exists,
        KEY_HEADS * KEY_SIZE + channel, CHANNELS, TAPS, KEY_SIZE, KEYS,
    )  # fmt: skip
    value = _convolve(
        inputs, stride, taps, earlier, source >= 0, kept, target >= 0, place, exists,
        2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE, CHANNELS, TAPS, VALUE_SIZE, VALUES,
    )  # fmt: skip
    query *= tl.rsqrt(tl.sum(query * query, 1) + _UNIT_EPS)[:, None] * KEY_SIZE**-0.5
    key *= tl.rsqrt(tl.sum(key * key, 1) + _UNIT_EPS)[:, None]
    return query, key, value


@jit()
def _strength_and_log_decay(gates, exists, rates, biases, head, HEADS: tl.constexpr):
    strength = 1.0 / (1.0 + tl.exp(-tl.load(gates + head, exists, 0.0).to(tl.float32)))
    x = tl.load(gates + HEADS + head, exists, 0.0).to(tl.float32) + tl.load(biases + head)
    small = tl.exp(-tl.abs(x))  # 1 + small would round it away, and a large rate would magnify the loss
    log1p = tl.where(small < 0.02, small * (1.0 - small * (0.5 - small * (1 / 3 - small / 4))), tl.log(1.0 + small))
    return strength, -tl.load(rates + head) * (tl.maximum(x, 0.0) + log1p)


@jit()
def _matrix(head, column, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr):
    """Where some columns of a head's matrix lie in a slot, and which of those places exist."""
    row = tl.arange(0, KEYS)[:, None]
    return (head * KEY_SIZE + row) * VALUE_SIZE + column, (row < KEY_SIZE) & (column < VALUE_SIZE)


@jit()
def _normed_and_gated(y, gate, exists, norm, eps, VALUE_SIZE: tl.constexpr, VALUES: tl.constexpr):
    column = tl.arange(0, VALUES)[None, :]
    y *= tl.rsqrt(tl.sum(y * y, 1) / VALUE_SIZE + eps)[:, None] * tl.load(norm + column, column < VALUE_SIZE, 0.0)
    return y * activated(tl.load(gate + column, exists, 0.0).to(tl.float32), "silu")


@jit("sources", "targets")
def _step(
    inputs, gates, stride, gate_stride, taps, rates, biases, states, sources, targets, slot_stride, norm, eps, result,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    source = tl.load(sources + token).to(tl.int64)
    target = tl.load(targets + token).to(tl.int64)
    column = tl.arange(0, VALUES)[None, :]
    cell, is_cell = _matrix(head, column, KEY_SIZE, VALUE_SIZE, KEYS)
    state = tl.load(states + source * slot_stride + cell, is_cell & (source >= 0), 0.0)
    inputs += token * stride
    place = tl.full((1, 1), 0, tl.int32)
    query, key, value = _heads(
        inputs, stride, taps, states, source, target, slot_stride, place, place == 0, head,
        KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, KEYS, VALUES,
    )  # fmt: skip
    strength, log_decay = _strength_and_log_decay(gates + token * gate_stride, head < HEADS, rates, biases, head, HEADS)
    key = tl.trans(key)
    state *= tl.exp(log_decay)
    state += key * (strength * (value - tl.sum(key * state, 0)[None, :]))
    tl.store(states + target * slot_stride + cell, state, is_cell & (target >= 0))
    y = tl.sum(tl.trans(query) * state, 0)[None, :]
    gate = inputs + 2 * KEY_HEADS * KEY_SIZE + (HEADS + head) * VALUE_SIZE
    y = _normed_and_gated(y, gate, column < VALUE_SIZE, norm, eps, VALUE_SIZE, VALUES)
    tl.store(result + (token * HEADS + head) * VALUE_SIZE + column, y, column < VALUE_SIZE)


@jit()
def _convolved_heads(
    convolved, token, head,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
):  # fmt: skip
    """Where a value head's queries, keys and values begin."""
    row = convolved + token * (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE)
    queries = row + head // (HEADS // KEY_HEADS) * KEY_SIZE
    return queries, queries + KEY_HEADS * KEY_SIZE, row + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE


@jit()
def _inverse(lower, ROWS: tl.constexpr, LEVELS: tl.constexpr):
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    The series in powers of the triangle is shorter to write, but loses all precision when keys repeat.
    """
    apart = tl.arange(0, ROWS)[:, None] ^ tl.arange(0, ROWS)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse


@jit("sources", "targets", "query_starts", "sequences")
def _prepare_chunks(
    inputs, gates, stride, gate_stride, taps, rates, biases, states, sources, targets, slot_stride,
    query_starts, convolved, writers, readers, log_decays, sequences,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, ROWS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """`writers` turns a chunk's errors against S into its u, and `readers` turns u into its part of the outputs."""
    head = tl.program_id(1)
    sequence, first_token, fed, first_row = find_segment(query_starts, sequences, tl.program_id(0), ROWS, 1)
    if first_row < fed:
        index = tl.arange(0, ROWS)
        is_token = first_row + index < fed
        token = (first_token + first_row + index).to(tl.int64)
        exists = is_token[:, None]
        query, key, value = _heads(
            inputs + first_token.to(tl.int64) * stride, stride, taps, states, tl.load(sources + sequence),
            tl.load(targets + token, is_token, -1)[:, None], slot_stride, first_row + index[:, None], exists, head,
            KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, KEYS, VALUES,
        )  # fmt: skip
        query, key = query.to(convolved.dtype.element_ty), key.to(convolved.dtype.element_ty)
        queries, keys, values = _convolved_heads(
            convolved, token[:, None], head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE
        )
        channel, column = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
        writes_keys = exists & (channel < KEY_SIZE) & (head % (HEADS // KEY_HEADS) == 0)
        tl.store(queries + channel, query, writes_keys)
        tl.store(keys + channel, key, writes_keys)
        tl.store(values + column, value, exists & (column < VALUE_SIZE))

        strength, own = _strength_and_log_decay(gates + token * gate_stride, is_token, rates, biases, head, HEADS)
        log_decay = tl.cumsum(own.to(tl.float64), 0)
        tl.store(log_decays + token * HEADS + head, log_decay, is_token)
        between = (log_decay[:, None] - log_decay[None, :]).to(tl.float32)
        decay = tl.exp(tl.where(index[:, None] >= index[None, :], between, float("-inf")))
        cell = (token[:, None] * HEADS + head) * ROWS + index[None, :]
        tl.store(readers + cell, tl.dot(query, tl.trans(key), input_precision="ieee") * decay, exists)
        overlap = tl.dot(key, tl.trans(key), input_precision="ieee") * decay * strength[:, None]
        inverse = _inverse(tl.where(index[:, None] > index[None, :], overlap, 0.0), ROWS, LEVELS)
        tl.store(writers + cell, inverse * strength[None, :], exists)


@jit()
def _state_after(last, state, key, written, log_decay, ROWS: tl.constexpr):
    """From the state before a chunk, that after its row `last`."""
    index = tl.arange(0, ROWS)
    total = tl.sum(tl.where(index == last, log_decay, 0.0), 0)
    decay = tl.exp(tl.where(index <= last, (total - log_decay).to(tl.float32), float("-inf")))
    left = (written * decay[:, None]).to(key.dtype)
    return tl.dot(tl.trans(key), left, state * tl.exp(total.to(tl.float32)), input_precision="ieee")


@jit("sources", "targets", "query_starts")
def _scan_chunks(
    states, sources, targets, slot_stride, query_starts, convolved, writers, readers, log_decays, outputs,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    index, channel = tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cell, is_cell = _matrix(head, column, KEY_SIZE, VALUE_SIZE, KEYS)
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(states + source * slot_stride + cell, is_cell & (source >= 0), 0.0)
    stop = tl.load(query_starts + sequence + 1)
    for start in loop(tl.load(query_starts + sequence), stop, ROWS):
        token = (start + index).to(tl.int64)
        is_token = token < stop
        exists, own = is_token[:, None], token[:, None] * HEADS + head
        queries, keys, values = _convolved_heads(
            convolved, token[:, None], head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE
        )
        query = tl.load(queries + channel, exists & (channel < KEY_SIZE), 0.0)
        key = tl.load(keys + channel, exists & (channel < KEY_SIZE), 0.0)
        value = tl.load(values + column, exists & (column < VALUE_SIZE), 0.0).to(tl.float32)
        writer = tl.load(writers + own * ROWS + index[None, :], exists, 0.0)
        reader = tl.load(readers + own * ROWS + index[None, :], exists, 0.0)
        log_decay = tl.load(log_decays + token * HEADS + head, is_token, 0.0)

        decay, before = tl.exp(log_decay.to(tl.float32))[:, None], state.to(key.dtype)
        error = value - decay * tl.dot(key, before, input_precision="ieee")
        written = tl.dot(writer, error.to(key.dtype), input_precision="ieee")
        y = decay * tl.dot(query, before, input_precision="ieee")
        y = tl.dot(reader, written.to(key.dtype), y, input_precision="ieee")
        tl.store(outputs + own * VALUE_SIZE + column, y, exists & (column < VALUE_SIZE))

        kept = tl.where(tl.load(targets + token, is_token, -1) >= 0, index, ROWS)
        last = tl.min(kept, 0)
        while last < ROWS:
            slot = states + tl.load(targets + start + last).to(tl.int64) * slot_stride
            tl.store(slot + cell, _state_after(last, state, key, written, log_decay, ROWS), is_cell)
            last = tl.min(tl.where(kept > last, kept, ROWS), 0)
        if start + ROWS < stop:
            state = _state_after(ROWS - 1, state, key, written, log_decay, ROWS)


@jit("tokens")
def _gate_heads(
    outputs, gate, norm, eps, result, tokens, stride,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, VALUES)[None, :]
    exists = (row // HEADS < tokens) & (column < VALUE_SIZE)
    y = tl.load(outputs + row * VALUE_SIZE + column, exists, 0.0).to(tl.float32)
    gate += row // HEADS * stride + row % HEADS * VALUE_SIZE
    y = _normed_and_gated(y, gate, exists, norm, eps, VALUE_SIZE, VALUES)
    tl.store(result + row * VALUE_SIZE + column, y, exists)
