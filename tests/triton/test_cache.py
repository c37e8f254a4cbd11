"""Paged attention and the fused decoder, over caches whose unwritten slots hold NaN."""

import mmap
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from omnizoo.kernels import PAGE_SIZE, AttentionRule, PagedBatch, Rotation
from omnizoo.kernels.fusing import FusedAttention, FusedGatedMLP, FusedHead, Projection

PAGES = 40


def paged_batch(spans, device="cpu", first_page=0):
    """For each sequence's (cached, fed) tokens. Its pages run backwards, between those of the others."""
    table = [[first_page + page for page in range(PAGES - 1 - s, -1, -4)] for s in range(len(spans))]
    fields = {
        "query_starts": list(accumulate((fed for _, fed in spans), initial=0)),
        "lengths": [cached + fed for cached, fed in spans],
        "page_table": table,
        "slots": [
            pages[token // PAGE_SIZE] * PAGE_SIZE + token % PAGE_SIZE
            for pages, (cached, fed) in zip(table, spans, strict=True)
            for token in range(cached, cached + fed)
        ],
    }
    return PagedBatch(**{name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in fields.items()})


def new_cache(kernels, kv_heads, size, layers=1):
    return kernels.allocate_cache(layers, PAGES, kv_heads, size, kernels.dtype).fill_(torch.nan)


def check_steps(trial, steps, heads, kv_heads, size, cache=None, first_page=0):
    cache = new_cache(trial.kernels, kv_heads, size)[0] if cache is None else cache
    reference_cache = new_cache(trial.reference, kv_heads, size)[0]
    for spans in steps:
        qkv = trial.random(sum(fed for _, fed in spans), heads + 2 * kv_heads, size).split([heads, *[kv_heads] * 2], 1)
        got = trial.kernels.paged_attention(*map(trial.put, qkv), paged_batch(spans, trial.device, first_page), cache)
        trial.check(got, trial.reference.paged_attention(*qkv, paged_batch(spans), reference_cache))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(7, 1, 128), (2, 2, 96), (4, 2, 72), (20, 1, 16)])
@pytest.mark.parametrize("programs", [1, 8], ids=["whole", "split"])
def test_prefill_then_mixed_steps_then_decode(trial, heads, kv_heads, size, programs):
    trial.tiling.busy_programs = programs
    steps = [[(0, 17), (0, 2)], [(17, 3), (2, 1)], [(20, 1), (3, 1)]]
    check_steps(trial, steps, heads, kv_heads, size)


def test_a_context_of_several_blocks_and_splits(trial):
    check_steps(trial, [[(0, 139)], [(139, 1)]], 1, 1, 64)
    trial.tiling.busy_programs = 2
    check_steps(trial, [[(0, 70)], [(70, 1)]], 1, 1, 16)


def test_a_late_chunk_splits_its_keys(trial):
    prefill = trial.tiling.prefill
    trial.tiling.prefill = lambda *sizes: prefill(*sizes)._replace(depth=0)  # however few they are
    check_steps(trial, [[(0, 120)], [(120, 20)]], 1, 1, 16)


def ruled_batch(spans, window, device="cpu"):
    """Tokens 3 to 37 see each other. Only a window's pages are right, and those out of sight are given as page 0."""
    batch = paged_batch(spans, device)
    table = batch.page_table.clone()
    for pages, (cached, _) in zip(table, spans, strict=True):
        pages[: max(cached + 1 - window, 0) // PAGE_SIZE] = 0
    ends = [
        min(38, cached + fed) if 3 <= i < 38 else i + 1 for cached, fed in spans for i in range(cached, cached + fed)
    ]
    return replace(
        batch, horizons=batch.slots.new_tensor(ends), window_page_table=table, window_slots=batch.slots,
        page_table=batch.page_table.flip(1), slots=batch.slots.flip(0),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("rule", "heads", "size", "programs"),
    [
        (AttentionRule(window=7, sees_ahead=True, scale=0.3), 3, 24, 1),
        (AttentionRule(window=40, soft_cap=2), 2, 512, 6),
    ],
)
def test_attention_by_a_rule(trial, rule, heads, size, programs):
    trial.tiling.busy_programs = programs
    cache, reference_cache = (new_cache(kernels, 1, size)[0] for kernels in (trial.kernels, trial.reference))
    for spans in [[(0, 57), (0, 2)], [(57, 3), (2, 1)], [(60, 1), (3, 1)]]:
        qkv = trial.random(sum(fed for _, fed in spans), heads + 2, size).split([heads, 1, 1], 1)
        batch, placed = ruled_batch(spans, rule.window), ruled_batch(spans, rule.window, trial.device)
        got = trial.kernels.masked_attention(*map(trial.put, qkv), placed, cache, rule)
        trial.check(got, trial.reference.masked_attention(*qkv, batch, reference_cache, rule))
    got = trial.kernels.masked_attention(trial.put(-qkv[0]), None, None, placed, cache, rule)
    trial.check(got, trial.reference.masked_attention(-qkv[0], None, None, batch, reference_cache, rule))


@pytest.mark.parametrize("rule", [AttentionRule(), AttentionRule(window=4, soft_cap=3.0)], ids=["causal", "ruled"])
@pytest.mark.parametrize("programs", [1, 8], ids=["whole", "split"])
def test_padding_writes_nothing_and_gets_zeros(trial, programs, rule):
    trial.tiling.busy_programs = programs
    batch = paged_batch([(0, 1), (0, 1)], trial.device)
    batch.slots[1], batch.lengths[1] = -1, 0
    queries, keys, values = trial.put(trial.random(3, 2, 1, 16))
    cache = new_cache(trial.kernels, 1, 16, layers=2)
    got = trial.kernels.masked_attention(queries, keys, values, batch, cache[1], rule)
    assert got.tolist() == [values[0, 0].tolist(), [0] * 16]
    assert cache.isfinite().sum() == 2 * 16


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's about NaN, in the interpreter
@pytest.mark.parametrize("programs", [1, 8], ids=["whole", "split"])
@pytest.mark.parametrize("rule", [AttentionRule(), AttentionRule(window=4, sees_ahead=True)], ids=["causal", "ruled"])
def test_a_padded_step_with_a_prompt(exact, rule, programs):
    exact.tiling.busy_programs = programs
    spans, qkv = [(0, 9), (0, 1)], exact.random(10, 4, 16).split([2, 1, 1], 1)
    batch = ruled_batch(spans, rule.window) if rule.window else paged_batch(spans)
    cache, wanted = (new_cache(kernels, 1, 16)[0] for kernels in (exact.kernels, exact.reference))
    got = exact.kernels.masked_attention(*(exact.with_padding(x) for x in qkv), exact.padded(batch), cache, rule)
    exact.check(got[:10], exact.reference.masked_attention(*qkv, batch, wanted, rule))
    assert cache.isfinite().sum() == 10 * 2 * 16

    rule, batch = AttentionRule(crosses=True), batch.under(rule)
    batch = replace(batch, cross_page_table=batch.page_table.flip(0), cross_lengths=batch.lengths.flip(0))
    got = exact.kernels.masked_attention(exact.with_padding(qkv[0]), None, None, exact.padded(batch), cache, rule)
    exact.check(got[:10], exact.reference.masked_attention(qkv[0], None, None, batch, wanted, rule))


def test_pages_beyond_32_bits(trial):
    first_page = 2**31 // (PAGE_SIZE * 64)
    shape = (2, first_page + PAGES, 1, PAGE_SIZE * 64)
    size = torch.Size(shape).numel() * trial.dtype.itemsize
    try:
        if trial.device == "cuda":
            cache = torch.empty(shape, dtype=trial.dtype, device="cuda")
        else:  # only the pages that are touched take memory
            cache = torch.frombuffer(mmap.mmap(-1, size), dtype=trial.dtype).view(shape)
    except (OSError, torch.OutOfMemoryError):
        pytest.skip(f"no room for a cache of {size >> 30} GiB")
    check_steps(trial, [[(0, 18)], [(18, 1)]], 2, 1, 64, cache, first_page)


def decoder_weights(kernels, put, tensors):
    def projection(weight, bias=None):
        return Projection(matrix=kernels.pack(weight.to(kernels.dtype)), bias=bias if bias is None else put(bias))

    common, blocks = {"norm_eps": 1e-5, "scale": 0.5}, []
    for norms, qkv, bias, output, gate_up, down in tensors["layers"]:
        blocks.append(FusedAttention(
            **common, norm=put(norms[0]), qkv=projection(qkv, bias), output=projection(output),
            num_heads=2, num_kv_heads=1, head_size=24, head_norms=tuple(map(put, tensors["head_norms"])) or None,
        ))  # fmt: skip
        mlp = {"gate_up": projection(gate_up), "down": projection(down), "activation": "silu"}
        blocks.append(FusedGatedMLP(**common, norm=put(norms[1]), **mlp))
    blocks[2] = replace(blocks[2], rule=AttentionRule(window=3, sees_ahead=True, soft_cap=1.0), rotation=1)
    blocks[2:] = [replace(block, post_norm=put(tensors["norm"].flip(0)), norm_eps=0.1) for block in blocks[2:]]
    return blocks, FusedHead(norm=put(tensors["norm"]), norm_eps=1e-5, output=projection(tensors["head"]))


def run_by_operation(kernels, weights, x, rotations, batch, cache, rows):
    def project(x, projection):
        return kernels.linear(x, projection.matrix, projection.bias)

    def finish(y, block):
        return 0.5 * (y if block.post_norm is None else kernels.rms_norm(y, block.post_norm, block.norm_eps))

    blocks, last = weights
    for mixer, mlp, pages in zip(blocks[::2], blocks[1::2], cache, strict=True):
        heads = project(kernels.rms_norm(x, mixer.norm, mixer.norm_eps), mixer.qkv).view(len(x), 4, 24)
        for head, norm in enumerate(mixer.head_norms[:1] + mixer.head_norms if mixer.head_norms else ()):
            heads[:, head] = kernels.rms_norm(heads[:, head], norm, mixer.norm_eps)
        kernels.rotate_(heads[:, :3], rotations[mixer.rotation])
        attended = kernels.masked_attention(*heads.split([2, 1, 1], 1), batch, pages, mixer.rule)
        x = x + finish(project(attended, mixer.output), mixer)
        y = project(kernels.rms_norm(x, mlp.norm, mlp.norm_eps), mlp.gate_up)
        x = x + finish(project(kernels.gated_activation(y, "silu"), mlp.down), mlp)
    hidden = kernels.rms_norm(x[rows], last.norm, 1e-5)
    return hidden, project(hidden, last.output)


@pytest.mark.parametrize(("style", "pairs"), [("neox", (12, 0)), ("neox", (5, 12)), ("interleaved", (6, 2))])
def test_the_fused_decoder(trial, style, pairs):
    trial.tiling.busy_programs = 1
    shapes = [(96, 40), (96,), (40, 48), (112, 40), (40, 56)]
    layers = [[trial.random(2, 40), *(trial.random(*shape) / 8 for shape in shapes)] for _ in range(2)]
    tensors = {"layers": layers, "norm": trial.random(40), "head": trial.random(50, 40)}
    tensors["head_norms"] = [1 + trial.random(24) / 4 for _ in range(2)] if style == "neox" else []
    decoder = trial.kernels.fuse_blocks(*decoder_weights(trial.kernels, trial.put, tensors))
    weights = decoder_weights(trial.reference, torch.clone, tensors)
    cache, reference_cache = (new_cache(kernels, 1, 24, layers=2) for kernels in (trial.kernels, trial.reference))
    for spans, wanted_rows in [([(0, 5), (0, 2)], [4, 6]), ([(5, 1), (2, 1)], [1])]:
        x = trial.random(sum(fed for _, fed in spans), 40)
        tables, rows = [trial.random(len(x), count) for count in pairs], torch.tensor(wanted_rows, dtype=torch.int32)
        rotations = [Rotation(cos=angles.cos(), sin=angles.sin(), style=style) for angles in tables]
        plain, embeddings = paged_batch(spans), trial.put(x)
        batch = replace(ruled_batch(spans, 3), page_table=plain.page_table, slots=plain.slots)
        batch = replace(batch, window_page_table=batch.window_page_table - 2, window_slots=plain.slots - 2 * PAGE_SIZE)
        got = decoder(embeddings, [*map(trial.placed, rotations)], trial.placed(batch), cache, rows.to(trial.device))
        wanted = run_by_operation(trial.reference, weights, x, rotations, batch, reference_cache, rows)
        for ours, theirs in zip((*got, embeddings), (*wanted, x), strict=True):
            trial.check(ours, theirs)
