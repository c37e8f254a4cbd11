"""Confirming the memory plan on a GPU, by running the costliest inputs before the KV cache takes the rest."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import PIL.Image
import torch

from omnizoo.blocks.block import share_of
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.batch import CrossFeed, Feed, build_batch
from omnizoo.model.device import upload
from omnizoo.model.encoder import encode_pieces
from omnizoo.model.model import Model
from omnizoo.plugin import AnyModality, Budget
from omnizoo.sampling.sampler import Sampler
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.graph_shapes import graph_shapes
from omnizoo.startup.machine import gpu_memory_for
from omnizoo.startup.memory import GIB, MemoryPlan, cache_fields, parts_of
from omnizoo.startup.planner import SHORTEST_USEFUL_CONTEXT, context_to_keep, warn_of_context
from omnizoo.startup.working_memory import SCORED_TOKENS_PER_STEP, graph_bytes, step_tokens
from omnizoo.types import Audio, AudioSize, ImageSize, InputError, Size, Video

_REMEDIES = (
    "Lower max_model_len, max_num_seqs or max_num_batched_tokens, declare smaller sizes in limit_mm_per_prompt, "
    "or free some of the GPU's memory."
)


def profile_run(config: EngineConfig, model: Model) -> MemoryPlan:
    """The plan with the working memory that was measured, where that is more. The KV cache gives way.

    It also compiles the kernels of encoders and prompts, so that no request waits for that.
    """
    args, plan, sizing, device = config.args, config.plan, config.sizing, model.kernels.device
    dummies = [
        partial(_encode_dummy, config, model, modality, size)
        for modality in config.family.modalities
        if modality.kind in config.worst_cases
        for size in config.worst_cases[modality.kind].sizes.values()
    ]
    encoder_bytes = max((_peak_bytes(dummy, device) for dummy in dummies), default=0)
    counts = dict.fromkeys([min(args.max_num_seqs, args.max_num_batched_tokens), 1])
    decoder_bytes = max(_peak_bytes(partial(_decode_dummy, config, model, count), device) for count in counts)
    if shapes := graph_shapes(config, model.kernels):
        tokens, rows = map(max, zip(*shapes, strict=True))
        decoder_bytes += graph_bytes(tokens, rows, sizing.token_bytes, config.family.decoder.vocab_size)
    torch.cuda.empty_cache()
    encoder_bytes, decoder_bytes = max(plan.encoder_bytes, encoder_bytes), max(plan.decoder_bytes, decoder_bytes)
    return _fitted(config, replace(plan, encoder_bytes=encoder_bytes, decoder_bytes=decoder_bytes))


def _fitted(config: EngineConfig, plan: MemoryPlan) -> MemoryPlan:
    """The KV cache shrinks if need be. Where no smaller step is left to try, so do the reserve and then the context."""
    if (excess := sum(parts_of(plan).values()) - plan.total_bytes) <= 0:
        return plan
    args, cache, wanted = config.args, config.sizing.cache, plan.max_model_len
    least = plan.kv_cache_bytes if args.kv_cache_memory_bytes else cache.num_bytes(cache.least(wanted))
    lacking = max(least + excess - plan.kv_cache_bytes, 0)
    if freed := 0 if config.fallback else min(lacking, plan.runtime_bytes):
        return _fitted(config, replace(plan, runtime_bytes=plan.runtime_bytes - freed))
    room = plan.kv_cache_bytes - excess
    length = bisect_left(range(1, wanted + 1), True, key=lambda n: cache.num_bytes(cache.least(n)) > room)
    if config.fallback:
        shortest = context_to_keep(config.fallback.plan, args.max_model_len or config.family.decoder.context_length)
    else:
        shortest = args.max_model_len or min(wanted, SHORTEST_USEFUL_CONTEXT)
    if args.kv_cache_memory_bytes or length < min(shortest, wanted):
        remedies = "Lower kv_cache_memory_bytes." if args.kv_cache_memory_bytes else _REMEDIES
        raise InputError(f"The largest inputs take {excess / GIB:.3g} GiB more than the plan has room for. {remedies}")
    if length < wanted:
        warn_of_context(length, wanted, args)
    return replace(plan, max_model_len=length, **cache_fields(cache, cache.within(room, length)))


def _peak_bytes(run: Callable[[], None], device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    with gpu_memory_for("on the largest inputs", _REMEDIES), torch.inference_mode():
        run()
    return torch.cuda.max_memory_allocated(device) - before


def _encode_dummy(config: EngineConfig, model: Model, modality: AnyModality, size: Size) -> None:
    """A step's worth of this size's costliest piece."""
    most = config.sizing.max_piece_costs[modality.kind]
    layout = modality.layout(size, config.items.options(modality.options, []), Budget(max_piece_cost=most))
    if (cost := max(layout.piece_costs)) > most:
        return  # every request for it is refused
    pieces = modality.preprocess(_blank(modality, size), layout)
    piece = next(islice(pieces, layout.piece_costs.index(cost), None))
    count = max(config.sizing.encoder_step_cost // cost, 1)
    encode_pieces(model.base.encoders[modality.kind], [piece] * count, model.kernels)


def _blank(modality: AnyModality, size: Size) -> PIL.Image.Image | Video | Audio:
    if isinstance(size, ImageSize):
        return PIL.Image.new("RGB", (size.width, size.height))
    if isinstance(size, AudioSize):
        return Audio(np.zeros(size.num_samples, np.float32), getattr(modality, "sample_rate"))  # noqa: B009 (audio's)
    return Video(np.zeros((size.num_frames, size.height, size.width, 3), np.uint8), size.timestamps, size.duration)


def _decode_dummy(config: EngineConfig, model: Model, num_sequences: int) -> None:
    """The most tokens in so many sequences, with the most logits, sampled in the dearest way."""
    args, spec, span = config.args, config.family.decoder, config.sizing.planned_span
    num_tokens = min(step_tokens(args, span), num_sequences * config.plan.max_model_len)
    num_rows = min(num_sequences + SCORED_TOKENS_PER_STEP, num_tokens)
    lengths = [len(share_of(num_tokens - span + bool(span), index, num_sequences)) for index in range(num_sequences)]
    lengths[0] += max(span - 1, 0)
    pages = array("i", range(-(-max(lengths) // PAGE_SIZE)))  # shared by all, since the values do not matter
    feeds = [
        Feed(model.base.decoder, 0, [0] * length, [0] * length * spec.rotary.num_axes, False, pages, length)
        for length in lengths
    ]
    cross_pages = range(config.sizing.cross.num_pages)
    if num_cross_rows := config.sizing.cross.num_rows:
        cross = CrossFeed(cross_pages, num_cross_rows, torch.zeros(num_cross_rows, spec.feature_size))
        feeds = [feed._replace(cross=cross) for feed in feeds]
    batch = build_batch([feeds[0]._replace(whole_spans=[(0, span)] if span else ()), *feeds[1:]])
    arrays = {**batch.arrays, "output_rows": batch.arrays["output_rows"][:num_rows]}
    placed = upload(arrays, model.kernels.device)
    cache = model.decoder.allocate_cache(len(pages), config.precision.kv_cache, 1, None, len(cross_pages))
    _, logits = model.decoder(replace(batch, arrays=placed), cache)
    Sampler(spec.vocab_size, model.kernels, args.max_num_seqs).run_costliest(logits, num_sequences)
