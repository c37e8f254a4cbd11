"""The engine's step: make room, encode, plan, run, update. Everything here runs on one thread."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable

import torch

from omnizoo.engine.encode_requests import EncodeRequest, EncodeRequests
from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.encoding import Encoding
from omnizoo.engine.pages import PagePool
from omnizoo.engine.request import Request
from omnizoo.engine.runner import Runner
from omnizoo.engine.scheduler import Chunk, Scheduler
from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.device import out_of_memory
from omnizoo.model.model import Model
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling.batch_sampler import BatchSampler
from omnizoo.sampling.detokenizer import TokenTexts
from omnizoo.sampling.sampler import RowSampler
from omnizoo.startup.config import EngineConfig
from omnizoo.types import EngineError, InputError


class Engine:
    def __init__(
        self, config: EngineConfig, model: Model, tokenizer: PromptTokenizer, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, from another thread, when a step that found nothing to do is worth repeating."""
        args, plan, spec = config.args, config.plan, config.family.decoder
        self.pool = PagePool(plan.kv_cache_tokens // PAGE_SIZE, config.sizing.warm_kv_tokens // PAGE_SIZE)
        row_bytes = spec.feature_size * model.kernels.dtype.itemsize
        self.media = EncoderCache(row_bytes, plan.encoder_cache_bytes, config.sizing.idle_feature_bytes)
        self.encode_requests = EncodeRequests(self.media)
        self._encoding = Encoding(self.media, model.kernels, spec.feature_size, config.sizing.encoder_step_cost, wake)
        self._scheduler = Scheduler(
            self.pool, self.media, args.max_num_seqs, args.max_num_batched_tokens, args.enable_prefix_caching
        )
        self._runner = Runner(config, model, self.media, self.pool.num_pages)
        self._token_texts = TokenTexts(tokenizer)
        self._seeds = random.Random(args.seed)
        self._arrivals = itertools.count()
        self._requests: dict[Request, list[Sequence]] = {}
        self._counts: Counter[str] = Counter()

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            seed = self._seeds.getrandbits(64) if request.params.seed is None else request.params.seed
            self._requests[request] = [Sequence(request, c, next(self._arrivals), seed) for c in request.completions]
            for sequence in self._requests[request]:
                self._scheduler.add(sequence)

    def abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self._requests:
                for completion in request.completions:
                    completion.finish("abort")
                self._report(request)
            elif request.listener:
                request.listener.abort()

    def close(self, error: EngineError) -> None:
        """Fail all that is unfinished. The caches may be in any state."""
        self._encoding.close()
        for request in self._requests:
            request.error = error
            request.report()
        self._requests = {}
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
        chunks = self._scheduler.plan()
        if chunks:
            self._run(sorted(chunks, key=lambda chunk: chunk.sequence.request.variant.identity))
        return served or encoded or bool(chunks)

    def metrics(self) -> dict[str, float]:
        """Under vLLM's names, where it has the same figure."""
        running = {sequence.request for sequence in self._scheduler.running}
        counts = self._counts
        return {
            "num_requests_running": len(running),
            "num_requests_waiting": len(self._requests) - len(running),
            "kv_cache_usage_perc": (self.pool.num_held + self.pool.count_lost()) / self.pool.num_pages,
            "mm_cache_pinned_bytes": self.media.pinned_bytes,
            "num_preemptions": self._scheduler.counts["preemptions"],
            "prompt_tokens": counts["prompt_tokens"],
            "generation_tokens": counts["generation_tokens"],
            "prefix_cache_queries": counts["prompt_tokens"],
            "prefix_cache_hits": counts["cached_tokens"],
            "mm_cache_queries": self.media.num_queries,
            "mm_cache_hits": self.media.num_hits,
        }

    def _run(self, chunks: list[Chunk]) -> None:
        try:
            sampler = self._runner.run(chunks)
        except Exception as error:
            if len(chunks) == 1:
                self._fail(chunks[0].sequence.request, _as_request_error(error))
                return
        else:
            self._update(chunks, sampler)
            return
        for chunk in chunks:  # each alone, to find the one at fault; writing keys and values twice does no harm
            if chunk.sequence.request in self._requests:
                self._run([chunk])

    def _update(self, chunks: list[Chunk], sampler: RowSampler | BatchSampler) -> None:
        changed: dict[Request, None] = {}
        row = 0
        for chunk in chunks:
            sequence, request = chunk.sequence, chunk.sequence.request
            self._scheduler.advance(chunk)
            for index in range(chunk.first_logits, chunk.stop):
                try:
                    if index + 1 < len(sequence.token_ids):
                        if index >= sequence.first_scored:  # earlier rows are there for a hidden state
                            self._score_prompt(request, sampler, row, sequence.token_ids[index + 1])
                    else:
                        self._append(sequence, sampler, row)
                        changed[request] = None
                except Exception as error:
                    request.error, changed[request] = _as_request_error(error), None
                row += 1
        for request in changed:
            self._report(request)

    def _score_prompt(self, request: Request, sampler: RowSampler | BatchSampler, row: int, token: int) -> None:
        texts = self._token_texts if request.params.detokenize else None
        request.prompt_logprobs.append(sampler.logprobs(row, token, request.params.prompt_logprobs or 0, texts))

    def _append(self, sequence: Sequence, sampler: RowSampler | BatchSampler, row: int) -> None:
        request, params = sequence.request, sequence.request.params
        token = sampler.token(row, sequence)
        texts = self._token_texts if params.detokenize else None
        logprobs = None if params.logprobs is None else sampler.logprobs(row, token, params.logprobs, texts)
        sequence.token_ids.append(token)
        sequence.completion.append(token, logprobs)
        self._counts["generation_tokens"] += 1
        if request.metrics.first_token_time is None:
            request.metrics.first_token_time = time.time()
            self._counts.update(prompt_tokens=sequence.prompt_length, cached_tokens=request.num_cached_tokens)
        if sequence.completion.finish_reason:
            self._scheduler.remove(sequence)

    def _fail(self, request: Request, error: Exception) -> None:
        if request in self._requests:
            request.error = error
            self._report(request)

    def _report(self, request: Request) -> None:
        if request.finished:
            for sequence in self._requests.pop(request):
                self._scheduler.remove(sequence)
        request.report()


def _as_request_error(error: Exception) -> Exception:
    if isinstance(error, InputError | EngineError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return out_of_memory("decoder")
    wrapped = EngineError(f"The decoder failed with {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
