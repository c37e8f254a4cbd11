"""Making the memory plan: the longest context that fits, the largest steps, and how the rest is shared out."""

import sys
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import get_args

import torch

from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import Quantization
from omnizoo.log import logger
from omnizoo.model.backends import Precision, is_native
from omnizoo.model.loading.blueprint import Blueprint, stored_dtype
from omnizoo.model.loading.formats import Formats, own_quantization
from omnizoo.prompt.limits import WorstCase
from omnizoo.quota import capacity_for
from omnizoo.startup.cache_size import CacheCost, CacheSize
from omnizoo.startup.cross_cache import IDLE_ITEMS, IDLE_SLOTS, CrossCost
from omnizoo.startup.machine import usable_bytes
from omnizoo.startup.memory import GIB, MemoryPlan, Sizing, amount, cache_fields, parts_of
from omnizoo.startup.reserves import MEDIA_BYTES, REQUEST_BYTES, Reserves, driver_bytes, runtime_bytes, speech_bytes
from omnizoo.startup.slots import SLOTS_PER_SEQUENCE, SlotCost
from omnizoo.startup.step_sizes import StepSize, items_at_once, larger_steps, least_step
from omnizoo.startup.working_memory import (
    MediaCost,
    graph_bytes,
    logit_bytes,
    longest_whole_span,
    penalty_bytes,
    step_tokens,
)
from omnizoo.types import InputError, Kind

SHORTEST_USEFUL_CONTEXT = 256
_STEP_SHARE = 8  # larger steps may take this part of the caches' memory
_REQUESTS_IN_CACHE = 4
_LEFT_TO_THE_CONTEXT = 288 << 20
_LEAST_BUDGET, _MOST_BUDGET = 32 << 20, 4 * GIB
_SESSION_ROWS = 4096  # sessions have room for these, however short memory is


def plan_memory(
    args: EngineArgs, blueprint: Blueprint, precision: Precision, worst_cases: Mapping[Kind, WorstCase]
) -> list[tuple[MemoryPlan, Sizing]]:
    """The plan with the least steps, after that with the largest if there is room for any larger.

    `worst_cases` has each kind of media that is loaded.
    """
    planner = _Planner(args, blueprint, precision, worst_cases)
    least = planner.least_for(planner.longest_context())
    plans = [planner.share_out(least)]
    if larger := planner.with_larger_steps(least, plans[0][0]):
        plans.insert(0, planner.share_out(larger))
    if (length := plans[0][0].max_model_len) < planner.wanted:
        warn_of_context(length, planner.wanted, args)
    return plans


def context_to_keep(least: MemoryPlan, wanted: int) -> int:
    """Larger steps than this plan's may shorten only a context that memory has cut anyway."""
    length = least.max_model_len
    return length if length == wanted else length - length // _STEP_SHARE


def warn_of_context(length: int, wanted: int, args: EngineArgs) -> None:
    see = "kv_cache_memory_bytes" if args.kv_cache_memory_bytes else "memory and limit_mm_per_prompt"
    logger.warning(
        "Memory holds a context of %d tokens, so max_model_len is that instead of %d. See %s.", length, wanted, see
    )


class _Planner:
    def __init__(
        self, args: EngineArgs, blueprint: Blueprint, precision: Precision, worst_cases: Mapping[Kind, WorstCase]
    ) -> None:
        spec, value_bytes = blueprint.family.decoder, precision.activations.itemsize
        native = is_native(args.kernels, precision.device)
        self.args = args
        self.on_cpu = precision.device.type == "cpu"
        session_format = blueprint.family.session_format
        self.holds_sessions = self.on_cpu or bool(session_format and session_format.carried_values)
        """Rows always wait on the host; only an encoder's carried state stays on the device."""
        self.context = spec.context_length
        self.wanted = args.max_model_len or self.context
        size = args.tensor_parallel_size
        shards = [blueprint.shard(rank, size) for rank in range(size)]
        # Ranks on a CPU share one memory. Each GPU has its own, and the last rank's shard is the largest.
        self.shards = shards if self.on_cpu else shards[-1:]
        step = least_step(args, precision.device)
        self.step_cost, self.feature_rows = step.encoder_cost * size, step.feature_rows
        devices = [precision.device] if self.on_cpu else _gpus(precision.device, size)
        self.total = int(args.memory or min(usable_bytes(device, args.gpu_memory_utilization) for device in devices))
        self.blueprint, self.precision, self.kinds = blueprint, precision, list(worst_cases)
        self.weight_bytes = self._weight_bytes(own_quantization(args))
        self.token_bytes = sum(shard.decoder.working_values(native) for shard in self.shards) * value_bytes
        self.vocab_size = spec.vocab_size
        decoder = self.shards[0].decoder
        self.span = longest_whole_span(blueprint.family, worst_cases) if decoder.sees_ahead else 0
        self.row_bytes = spec.feature_size * value_bytes
        self.cache = CacheCost(
            token_bytes=sum(shard.decoder.values_per_token for shard in self.shards) * precision.kv_cache.itemsize,
            window_token_bytes=sum(s.decoder.window_values_per_token for s in self.shards)
            * precision.kv_cache.itemsize,
            window=decoder.window,
            step_tokens=max(args.max_num_batched_tokens, self.span),
            max_num_seqs=args.max_num_seqs,
        )
        self.slots = SlotCost(sum(shard.decoder.slot_bytes for shard in self.shards), args)
        self.cross = CrossCost.of(blueprint.family, [shard.decoder for shard in self.shards], precision, worst_cases)
        self.holds_sessions &= not self.cross.num_rows
        self.media = {
            kind: MediaCost.of(worst, blueprint.encoders[kind], self.step_cost, precision, native)
            for kind, worst in worst_cases.items()
        }
        self.reserves = Reserves(
            runtime=runtime_bytes(args, blueprint, self.kinds) if self.on_cpu else driver_bytes(args, blueprint),
            speech=speech_bytes(blueprint, (precision.matrices or stored_dtype(blueprint.checkpoint)).itemsize),
            adapters=max(self.weight_bytes // 8, _LEAST_BUDGET) * (args.enable_lora and not args.lora_memory_bytes),
            requests=REQUEST_BYTES * (self.on_cpu and not args.request_memory_bytes),
            media=MEDIA_BYTES * (self.on_cpu and bool(self.media) and not args.media_memory_bytes),
        )
        self.idle_bytes = int(args.mm_processor_cache_gb * GIB) if self.media else 0
        if args.mm_processor_cache_gb == EngineArgs.mm_processor_cache_gb:  # the default yields when memory is short
            self.idle_bytes = min(self.idle_bytes, max(self.total - self.weight_bytes, 0) // 32)
            self.idle_bytes = min(self.idle_bytes, IDLE_ITEMS * self.cross.num_rows * self.row_bytes or self.idle_bytes)

    def least_for(self, length: int) -> MemoryPlan:
        """The smallest plan that serves one request of this length."""
        rows = _REQUESTS_IN_CACHE * sum(cost.worst.rows_in_a_request(length) for cost in self.media.values())
        rows = max(min(rows, length) + self.cross.num_rows, self.feature_rows * bool(self.media))
        cache_bytes = max(self.idle_bytes, rows * self.row_bytes)
        given = self.args.kv_cache_memory_bytes
        size = self.cache.within(given, length) if given else self._least_cache(length)
        one_session = min(length, _SESSION_ROWS) * self.row_bytes if self.media else 0
        num_slots = self.slots.num_beside(self.cache.num_bytes(size), self.total - self.weight_bytes)
        return MemoryPlan(
            total_bytes=self.total,
            weight_bytes=self.weight_bytes,
            encoder_bytes=max((cost.encoder_bytes(self._most_rows(length)) for cost in self.media.values()), default=0),
            media_bytes=self._least_media_bytes(length) if self.on_cpu else 0,
            encoder_cache_bytes=cache_bytes,
            decoder_bytes=self._decoder_bytes(min(self.span, length)),
            **cache_fields(self.cache, size),
            max_model_len=length,
            session_bytes=(self.args.session_memory_bytes or one_session) if self.holds_sessions else 0,
            request_bytes=(self.args.request_memory_bytes or 0) if self.on_cpu else 0,
            adapter_bytes=(self.args.lora_memory_bytes or 0) if self.args.enable_lora else 0,
            state_bytes=num_slots * self.slots.num_bytes,
            state_slots=num_slots,
            **self.cross.fields(1),
            max_num_seqs=int(self.args.max_num_seqs),
            max_num_batched_tokens=int(self.args.max_num_batched_tokens),
        )

    def with_larger_steps(self, least: MemoryPlan, whole: MemoryPlan) -> MemoryPlan | None:
        """Take the largest that cost the caches little, and give their least plan. `least` and `whole` are without."""
        args, length = self.args, least.max_model_len
        room = (_spare(least) + least.kv_cache_bytes) // _STEP_SHARE
        slot_bytes = SLOTS_PER_SEQUENCE * self.slots.num_bytes
        state_bytes = args.state_memory_bytes or (whole.state_bytes + whole.kv_cache_bytes) // 2
        most_sequences = state_bytes // slot_bytes if slot_bytes else sys.maxsize
        shortest = context_to_keep(least, self.wanted)
        for step in larger_steps(args, self.precision.device, length, most_sequences):
            self._take(step)
            with suppress(InputError):
                longest = self.longest_context()
                if longest >= shortest and _spare(least) - _spare(self.least_for(length)) <= room:
                    return self.least_for(longest)
        return None

    def _with_reserves(self, least: MemoryPlan) -> MemoryPlan:
        reserves = self._reserves_beside(least).within(min(self._room_for_reserves, _spare(least)))
        return replace(
            least,
            runtime_bytes=reserves.runtime,
            speech_bytes=reserves.speech,
            adapter_bytes=least.adapter_bytes + reserves.adapters,
            request_bytes=least.request_bytes + reserves.requests,
            media_bytes=least.media_bytes + reserves.media,
        )

    def longest_context(self) -> int:
        """The one asked for, or else the longest that fits. A shorter one also bounds pieces and the encoder cache."""
        args = self.args
        wanted = longest = self.wanted
        if wanted > self.context:
            raise InputError(f"max_model_len is {wanted}, but this model's context is {self.context}. Lower it.")
        if given := args.kv_cache_memory_bytes:
            longest = bisect_left(
                range(1, wanted + 1), True, key=lambda n: self.cache.num_bytes(self._least_cache(n)) > given
            )
            if longest < (args.max_model_len or 1):
                raise InputError(
                    f"kv_cache_memory_bytes={given} holds keys and values for {longest} tokens, "
                    f"but max_model_len is {wanted}. Raise the one or lower the other."
                )
        length = bisect_left(range(1, longest + 1), True, key=lambda n: _spare(self.least_for(n)) < 0)
        if length < (shortest := min(longest, self._shortest_context)):
            raise self._refusal(self.least_for(shortest), length)
        if args.memory:  # a promise, which the reserves keep. The default total leaves a margin for them
            length = shortest + bisect_left(range(shortest + 1, length + 1), True, key=self._crowds_reserves)
        return length

    def share_out(self, least: MemoryPlan) -> tuple[MemoryPlan, Sizing]:
        """Give the KV cache what it can use of the rest. What is still left lets requests raise their options."""
        least = self._with_reserves(least)
        share = _spare(least) // (8 if self.on_cpu else 32)  # on a GPU, the KV cache can use every byte
        growing = {
            "session_bytes": GIB * (self.args.session_memory_bytes is None and self.holds_sessions),
            "media_bytes": _MOST_BUDGET * bool(self.reserves.media),
            "request_bytes": _MOST_BUDGET * bool(self.reserves.requests),
            "adapter_bytes": _MOST_BUDGET * bool(self.reserves.adapters),
        }
        least = replace(least, **{name: max(getattr(least, name), min(most, share)) for name, most in growing.items()})
        num_slots = self.slots.num_within(least.state_bytes + _spare(least) // 2)
        least = replace(least, state_bytes=num_slots * self.slots.num_bytes, state_slots=num_slots)
        args, length, cache = self.args, least.max_model_len, self.cache
        if self.cross.num_rows:  # an item is of use only with pages for its sequence
            more = (
                _spare(least)
                * 9
                // 10
                // (self.cross.slot_bytes + least.kv_cache_bytes * (not args.kv_cache_memory_bytes))
            )
            least = replace(least, **self.cross.fields(min(1 + more, args.max_num_seqs + IDLE_SLOTS)))
        size = CacheSize(least.kv_cache_tokens, least.window_cache_tokens)
        if not args.kv_cache_memory_bytes:
            may_rise = self.on_cpu and not all(cost.worst.is_declared for cost in self.media.values())
            size = cache.within(least.kv_cache_bytes + _spare(least) * (9 if may_rise else 10) // 10, length)
        warm, passing_tokens = size._replace(tokens=cache.prefix_tokens(size, length)), size.window_tokens
        if self.on_cpu and not args.kv_cache_memory_bytes:
            size = CacheSize(*map(min, size, cache.useful(length)))
            warm, passing_tokens = cache.warm(length), cache.passing_tokens
            if self.cross.num_rows:  # a prefix serves only its own item
                warm = warm._replace(tokens=min(warm.tokens, IDLE_SLOTS * length))
        plan = replace(least, **cache_fields(cache, size))
        spans, room = range(1, cache.longest_step(size, length) + 1), plan.decoder_bytes + _spare(plan)
        max_span = bisect_left(spans, True, key=lambda span: self._decoder_bytes(span) > room)
        max_costs = {}
        for kind, cost in self.media.items():
            room = plan.encoder_bytes - cost.encoder_bytes(self._most_rows(length)) + _spare(plan)
            max_costs[kind] = cost.batch_cost(self._most_rows(length)) + room // max(
                cost.token_bytes + cost.input_bytes, 1
            )
        return plan, Sizing(
            encoder_step_cost=self.step_cost,
            items_at_once=items_at_once(self.precision.device),
            token_bytes=self.token_bytes,
            max_piece_costs=max_costs,
            idle_feature_bytes=self.idle_bytes,
            session_bytes=plan.session_bytes if self.holds_sessions else args.session_memory_bytes or GIB,
            planned_span=min(self.span, length),
            max_span=max_span,
            cache=replace(cache, step_tokens=max(cache.step_tokens, max_span)),
            cross=self.cross,
            warm_cache=warm,
            passing_tokens=passing_tokens,
            num_snapshots=self.slots.num_snapshots,
            media_bytes=args.media_memory_bytes
            or max(self._host_budget(plan.media_bytes, MEDIA_BYTES), self._least_media_bytes(length)),
            request_bytes=args.request_memory_bytes or self._host_budget(plan.request_bytes, REQUEST_BYTES),
            adapter_bytes=args.lora_memory_bytes or max(plan.adapter_bytes, _LEAST_BUDGET),
            media_costs=self.media,
            has_room_for_speech=plan.speech_bytes == self.reserves.speech or not args.memory,
        )

    def _take(self, step: StepSize) -> None:
        self.args = args = replace(self.args, max_num_seqs=step.sequences, max_num_batched_tokens=step.tokens)
        self.step_cost, self.feature_rows = step.encoder_cost * args.tensor_parallel_size, step.feature_rows
        self.cache = replace(self.cache, step_tokens=max(step.tokens, self.span), max_num_seqs=step.sequences)
        self.slots = replace(self.slots, args=args)
        self.media = {kind: replace(cost, step_cost=self.step_cost) for kind, cost in self.media.items()}
        vars(self).pop("_room_for_reserves", None)

    @cached_property
    def _shortest_context(self) -> int:
        declared = max((cost.worst.num_rows for cost in self.media.values() if cost.worst.is_declared), default=0)
        return self.args.max_model_len or min(declared + SHORTEST_USEFUL_CONTEXT, self.context)

    @cached_property
    def _room_for_reserves(self) -> int:
        spare = max(_spare(self.least_for(self._shortest_context)), 0)
        return spare - min(spare // 2, _LEFT_TO_THE_CONTEXT)

    def _reserves_beside(self, least: MemoryPlan) -> Reserves:
        return replace(self.reserves, media=max(self.reserves.media - least.media_bytes, 0))

    def _crowds_reserves(self, length: int) -> bool:
        least = self.least_for(length)
        return _spare(least) < min(self._reserves_beside(least).total, self._room_for_reserves)

    def _most_rows(self, length: int) -> int:
        """Of one item. The context does not bound those that cross attention reads."""
        return max(length, self.cross.num_rows)

    def _least_media_bytes(self, length: int) -> int:
        costliest = max((cost.costliest_bytes(self._most_rows(length)) for cost in self.media.values()), default=0)
        return self.args.media_memory_bytes or capacity_for(costliest)

    def _host_budget(self, planned: int, usual: int) -> int:
        if not self.on_cpu:
            return max(usual, min(_MOST_BUDGET, usable_bytes(torch.device("cpu"), 1 / 8)))
        return max(planned, _LEAST_BUDGET if self.args.memory else usual)

    def _weight_bytes(self, quantization: Quantization | None, matrices: torch.dtype | None = None) -> int:
        formats = Formats(self.blueprint.family.decoder, matrices or self.precision.matrices, quantization)
        dtype = self.precision.activations
        return sum(self.blueprint.weight_bytes(self.kinds, formats, dtype, shard) for shard in self.shards)

    def _least_cache(self, length: int) -> CacheSize:
        """A context that is still to be chosen would otherwise leave windows for just one sequence."""
        args = self.args
        room = args.kv_cache_memory_bytes or max(self.total - self.weight_bytes, 0)
        return self.cache.least(length, 0 if args.max_model_len else room // 4)

    def _decoder_bytes(self, span: int) -> int:
        rows = max(step_tokens(self.args, span) * self.token_bytes, self.cross.working_bytes)
        logits = len(self.shards) * logit_bytes(self.args, self.vocab_size)
        return rows + logits + penalty_bytes(self.args, self.vocab_size) + self._graph_bytes

    @property
    def _graph_bytes(self) -> int:
        args = self.args
        if self.on_cpu or args.enforce_eager or args.tensor_parallel_size > 1:
            return 0
        return graph_bytes(args.max_num_batched_tokens, args.max_num_seqs, self.token_bytes, self.vocab_size)

    def _refusal(self, least: MemoryPlan, length_that_fits: int) -> InputError:
        args, needed = self.args, self.total - _spare(least)
        parts = ", ".join(f"{name} {amount(size)}" for name, size in parts_of(least).items() if size)
        remedies = ["raise memory" if args.memory else "free some memory or raise gpu_memory_utilization"]
        if (size := self._weight_bytes(own_quantization(args), torch.bfloat16)) < self.weight_bytes:
            remedies.append(f'pass dtype="bfloat16" (weights {amount(size)})')
        for quantization in get_args(Quantization):
            if (size := self._weight_bytes(quantization)) < self.weight_bytes:
                remedies.append(f'pass quantization="{quantization}" (weights {amount(size)})')
        if args.max_model_len:
            remedies.append("lower max_model_len" + (f" to {length_that_fits}" if length_that_fits > 1 else ""))
        remedies += [f"lower {name}" for name in vars(args) if name.endswith("_memory_bytes") and getattr(args, name)]
        if self.media:
            remedies.append("declare smaller sizes or a count of 0 in limit_mm_per_prompt")
            remedies.append("lower mm_processor_kwargs or mm_processor_cache_gb")
        if self.blueprint.architecture.drafting_head:
            remedies.append('leave the drafting head out with speculative_config={"method": "ngram"}')
        if self._graph_bytes:
            remedies.append("pass enforce_eager=True")
        remedies.append("lower max_num_batched_tokens or max_num_seqs")
        return InputError(
            f"With max_model_len={least.max_model_len} the engine needs {amount(needed)} ({parts}), but has "
            f"{amount(self.total)}. To make it fit: {'; '.join(remedies)}."
        )


def _gpus(first: torch.device, count: int) -> list[torch.device]:
    return [first, *(torch.device(first.type, (first.index or 0) + rank) for rank in range(1, count))]


def _spare(plan: MemoryPlan) -> int:
    return plan.total_bytes - sum(parts_of(plan).values())
