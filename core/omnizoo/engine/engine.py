"""The engine's step: schedule, run, sample, commit. Everything here runs on one thread."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from omnizoo.engine.cross_slots import CrossSlots
from omnizoo.engine.drafter import Drafter
from omnizoo.engine.encode_requests import EncodeRequest, EncodeRequests
from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.encoding import Encoding
from omnizoo.engine.overlap import Overlap
from omnizoo.engine.pages import PagePool
from omnizoo.engine.request import Request
from omnizoo.engine.runner import Launched, Runner
from omnizoo.engine.scheduler import Chunk, Scheduler
from omnizoo.engine.sequence import Sequence
from omnizoo.engine.states import StateSlots
from omnizoo.engine.windows import WindowPages
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.device import out_of_memory
from omnizoo.model.model import Model
from omnizoo.outputs import Logprob, Logprobs
from omnizoo.prompt.builder import Prompt
from omnizoo.prompt.items import MediaItem
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling.detokenizer import TokenTexts
from omnizoo.sampling.sampler import Sample, Sampler, Sampling
from omnizoo.startup.config import EngineConfig, longest_draft
from omnizoo.startup.cross_cache import IDLE_SLOTS
from omnizoo.types import EngineError, InputError


class Engine:
    def __init__(
        self, config: EngineConfig, model: Model, tokenizer: PromptTokenizer, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, from another thread, when a step that found nothing to do is worth repeating."""
        args, plan, sizing, spec = config.args, config.plan, config.sizing, config.family.decoder
        self._spec = spec
        self._max_span, self._max_cross_rows = sizing.max_span, sizing.cross.num_rows
        pool = PagePool(plan.kv_cache_tokens // PAGE_SIZE, sizing.warm_cache.tokens // PAGE_SIZE)
        windows, states = (
            _window_pages(config),
            StateSlots(plan.state_slots, sizing.num_snapshots) if plan.state_slots else None,
        )
        self._page_pools = [pool, windows.pool] if windows else [pool]
        self._slot_pool = states.pool if states else None
        self._cross = _cross_slots(config)
        row_bytes = spec.feature_size * model.kernels.dtype.itemsize
        self.media = EncoderCache(row_bytes, plan.encoder_cache_bytes, sizing.idle_feature_bytes)
        self.encode_requests = EncodeRequests(self.media)
        self._encoding = Encoding(config, self.media, model.kernels, wake)
        self._scheduler = Scheduler(pool, windows, states, self.media, args, tokenizer.stop_ids, self._cross)
        self._runner = Runner(config, model, self.media, self._cross)
        self._sampler = Sampler(spec.vocab_size, model.kernels, args.max_num_seqs)
        longest = longest_draft(config, model.kernels)
        self._drafter = Drafter(config, self._scheduler, longest, self._runner.head) if longest else None
        self._overlap = Overlap(self._scheduler, self._runner) if self._runner.never_waits and not longest else None
        self._token_texts = TokenTexts(tokenizer)
        self._seeds = random.Random(args.seed)
        self._requests: dict[Request, list[Sequence]] = {}
        self._counts: Counter[str] = Counter()
        self._num_generated = 0

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            seed = self._seeds.getrandbits(64) if request.params.seed is None else request.params.seed
            self._requests[request] = []
            for completion in request.completions:
                completion.seed(seed)
                sequence = Sequence(request, completion, self._spec.rotary.long_after)
                self._requests[request].append(sequence)
                self._scheduler.add(sequence)
            if request.prompt.longest_whole_span > self._max_span:
                self._fail(request, _too_long_a_span(request.prompt, self._max_span))
            elif (item := request.prompt.cross_item) and item.layout.num_rows > self._max_cross_rows:
                self._fail(request, _too_many_rows(item, self._max_cross_rows))

    def abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self._requests:
                for completion in request.completions:
                    completion.finish("abort")
                self._report(request)
            elif request.listener:
                request.listener.abort()

    def close(self, error: EngineError) -> None:
        """Fail all that is unfinished. The caches may be in any state, and another thread may be stuck in a step."""
        self._encoding.close()
        for request in list(self._requests):
            if self._requests.pop(request, None) is not None:  # whoever takes it out sends its last output
                request.error = error
                request.report()
        self.encode_requests.close(error)

    def step(self) -> bool:
        """Whether there was anything to do."""
        served = self.encode_requests.serve()
        self._scheduler.make_room()
        encoded = self._encoding.step()
        for holder, error in self._encoding.take_failures():
            if isinstance(holder, Sequence):
                self._fail(holder.request, error)
            elif isinstance(holder, EncodeRequest):
                self.encode_requests.settle(holder, error)
        launched = self._overlap.take() if self._overlap else None
        if chunks := launched.chunks if launched else self._scheduler.plan():
            self._run(self._drafter.add_drafts(chunks) if self._drafter else chunks, launched, self._overlap)
        return served or encoded or bool(chunks)

    def forget_prefixes(self) -> None:
        for pool in filter(None, [*self._page_pools, self._slot_pool]):
            pool.forget_prefixes()

    def forget_media(self) -> None:
        self.media.forget_idle()
        if self._cross:
            self._cross.forget_idle()

    def metrics(self) -> dict[str, float]:
        """Under vLLM's names, where it has the same figure."""
        running = {sequence.request for sequence in self._scheduler.running}
        counts, drafted = self._counts, self._drafter.counts if self._drafter else Counter()
        return {
            "num_requests_running": len(running),
            "num_requests_waiting": len(self._requests) - len(running),
            "kv_cache_usage_perc": max(pool.usage for pool in self._page_pools),
            **({"recurrent_state_usage_perc": self._slot_pool.usage} if self._slot_pool else {}),
            **({"cross_cache_usage_perc": self._cross.usage} if self._cross else {}),
            "mm_cache_pinned_bytes": self.media.pinned_bytes,
            "num_preemptions": self._scheduler.counts["preemptions"],
            "prompt_tokens": counts["prompt_tokens"],
            "generation_tokens": self._num_generated,
            "prefix_cache_queries": counts["prompt_tokens"],
            "prefix_cache_hits": counts["cached_tokens"],
            "mm_cache_queries": self.media.num_queries,
            "mm_cache_hits": self.media.num_hits,
            **{f"spec_decode_num_{name}": drafted[name] for name in ("drafts", "draft_tokens", "accepted_tokens")},
        }

    def _run(self, chunks: list[Chunk], launched: Launched | None = None, overlap: Overlap | None = None) -> None:
        """Until the commit only pages and slots that nobody else can find change, so what fails can run again."""
        has_drafts = bool(self._drafter) and any(chunk.draft for chunk in chunks)
        try:
            chunks, firsts, hidden, logits, _ = launched = launched or self._runner.launch(chunks)
            sampling = self._sample(chunks, firsts, logits)
            if overlap:
                overlap.launch_after(launched, sampling.tokens)
            samples = sampling.samples()
            if has_drafts and (fault := next((each for each in samples if isinstance(each, Exception)), None)):
                raise fault  # a wrong guess that overflows may spoil the rows before it
        except Exception as error:
            if overlap:
                overlap.drop()
            if len(chunks) == 1 and not has_drafts:
                self._fail(chunks[0].sequence.request, _as_request_error(error))
                return
        else:
            changed = self._commit(chunks, firsts, samples, hidden)
            if has_drafts:
                self._verify(chunks, firsts, logits)
            self._end_step(chunks, changed, hidden)
            return
        for chunk in chunks:  # each alone and without its draft, to find the one at fault
            if chunk.sequence.request in self._requests:
                self._scheduler.take_back(chunk)
                self._run([chunk._replace(draft=())])

    def _sample(self, chunks: list[Chunk], firsts: list[int], logits: Tensor) -> Sampling:
        """For the chunks' outputs. `firsts` has where each chunk's begin among the logits."""
        rows = [chunk.sequence.row(index) for chunk in chunks for index in chunk.outputs]
        if len(rows) == len(logits):
            return self._sampler.start(rows, logits, range(len(rows)))
        at = [first + index for chunk, first in zip(chunks, firsts, strict=True) for index in range(len(chunk.outputs))]
        return self._sampler.start(rows, logits, at)

    def _commit(
        self, chunks: list[Chunk], firsts: list[int], samples: list[Sample | Exception], hidden: Tensor | None
    ) -> list[Request]:
        """Returns the requests that have news."""
        changed: dict[Request, None] = {}
        stop = 0
        for chunk, first in zip(chunks, firsts, strict=True):
            sequence, outputs = chunk.sequence, chunk.outputs
            request, start, stop = sequence.request, stop, stop + len(outputs)
            chosen = samples[stop - 1] if outputs.stop == len(sequence.token_ids) else None
            if isinstance(chosen, Exception):  # only a choice can fail
                request.error, changed[request] = chosen, None
                continue
            try:
                self._scheduler.commit(chunk)
                if chunk.start < sequence.prompt_length or request.listener:
                    self._take_prompt_rows(chunk, samples[start:stop], None if hidden is None else hidden[first:])
                if chosen:
                    changed[request] = None
                    self._append(sequence, chosen)
            except Exception as error:
                request.error, changed[request] = _as_request_error(error), None
        return list(changed)

    def _take_prompt_rows(self, chunk: Chunk, samples: list[Sample | Exception], hidden: Tensor | None) -> None:
        """Their logprobs, and the hidden state that a listener waits for."""
        request = chunk.sequence.request
        for row, (index, sample) in enumerate(zip(chunk.outputs, samples, strict=True)):
            assert isinstance(sample, Sample)
            if request.listener and index == request.listener.awaited_state and hidden is not None:
                request.listener.take_state(hidden[row].clone())
            if sample.logprobs and index + 1 < len(chunk.sequence.token_ids):
                request.prompt_logprobs.append(self._logprobs(request, sample))

    def _verify(self, chunks: list[Chunk], firsts: list[int], logits: Tensor) -> None:
        """A right guess has made the next row true. That is sampled and committed as a step of its own would be.

        A row that fails is left to the next step, which meets the same fault if it is the sequence's own.
        """
        pairs = zip(chunks, firsts, strict=True)
        while right := {rest: first + 1 for chunk, first in pairs if (rest := chunk.after_right_guess())}:
            try:
                samples = self._sample([*right], [*right.values()], logits).samples()
            except Exception:
                return
            for (chunk, first), sample in zip(right.items(), samples, strict=True):
                if isinstance(sample, Sample):
                    if chunk.sequence.request.listener:  # it hears each token alone
                        chunk.sequence.request.report()
                    self._commit([chunk], [first], [sample], None)
            pairs = zip(right, right.values(), strict=True)

    def _end_step(self, chunks: list[Chunk], changed: list[Request], hidden: Tensor | None) -> None:
        if self._drafter:
            self._drafter.follow(chunks, hidden)
        for chunk in chunks:
            if chunk.sequence.completion.finish_reason:
                self._remove(chunk.sequence)
            elif self._drafter:
                self._scheduler.take_back(chunk)
        for request in changed:
            if request.is_streamed or request.finished:
                self._report(request)

    def _append(self, sequence: Sequence, sample: Sample) -> None:
        request = sequence.request
        sequence.token_ids.append(sample.token)
        sequence.completion.append(sample.token, self._logprobs(request, sample) if sample.logprobs else None)
        self._num_generated += 1
        if request.metrics.first_token_time is None:
            request.metrics.first_token_time = time.time()
            self._counts.update(prompt_tokens=sequence.prompt_length, cached_tokens=request.num_cached_tokens)

    def _logprobs(self, request: Request, sample: Sample) -> Logprobs:
        assert sample.logprobs
        texts, has_text = self._token_texts, request.params.detokenize
        return {token: Logprob(*score, *texts[token] if has_text else ()) for token, score in sample.logprobs.items()}

    def _fail(self, request: Request, error: Exception) -> None:
        if request in self._requests:
            request.error = error
            self._report(request)

    def _report(self, request: Request) -> None:
        if request.finished:
            for sequence in self._requests.pop(request):
                self._remove(sequence)
        request.report()

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self._sampler.forget(sequence.completion)
        if self._drafter:
            self._drafter.forget(sequence)


def _window_pages(config: EngineConfig) -> WindowPages | None:
    sizing = config.sizing
    if not sizing.cache.window:
        return None
    sizes = config.plan.window_cache_tokens, sizing.warm_cache.window_tokens, sizing.passing_tokens
    return WindowPages(sizing.cache.window, config.args.max_num_batched_tokens, *(size // PAGE_SIZE for size in sizes))


def _cross_slots(config: EngineConfig) -> CrossSlots | None:
    sizing, num_slots = config.sizing, config.plan.cross_cache_items
    num_idle = IDLE_SLOTS if sizing.idle_feature_bytes else 0
    return CrossSlots(num_slots, sizing.cross.num_pages, num_idle) if num_slots else None


def _too_many_rows(item: MediaItem, most: int) -> InputError:
    return InputError(
        f"{item.label}: it has {item.layout.num_rows} rows, and memory is planned for {most}. Pass a smaller one, or "
        "give the engine the limit_mm_per_prompt and mm_processor_kwargs to plan for."
    )


def _too_long_a_span(prompt: Prompt, most: int) -> InputError:
    span = next(span for span in prompt.spans if span.sees_ahead and span.stop - span.start > most)
    return InputError(
        f"{span.item.label}: {span.stop - span.start} of its tokens are computed at once, and memory allows {most}. "
        "Lower this request's mm_processor_kwargs, or give them to the engine, which then plans for them; or raise "
        "max_num_batched_tokens."
    )


def _as_request_error(error: Exception) -> Exception:
    if isinstance(error, InputError | EngineError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return out_of_memory("decoder")
    wrapped = EngineError(f"The decoder failed with {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
