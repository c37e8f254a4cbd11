"""From a step's chunks to tensors, through the decoder, to the sampler."""

from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.graphs import DeviceSteps, bucket_sizes
from omnizoo.engine.scheduler import Chunk
from omnizoo.engine.step_inputs import StepInputs, page_table
from omnizoo.kernels import PAGE_SIZE, PagedBatch
from omnizoo.model.decoder import Group, Step
from omnizoo.model.model import Model
from omnizoo.sampling.batch_sampler import BatchSampler, Draws
from omnizoo.sampling.sampler import RowSampler
from omnizoo.startup.config import EngineConfig


def graph_buckets(config: EngineConfig, model: Model) -> list[int]:
    """The batch sizes that decode in CUDA graphs. Only the Triton back end decodes without reading values back."""
    args, kernels = config.args, model.kernels
    if args.enforce_eager or args.tensor_parallel_size > 1 or (kernels.name, kernels.device.type) != ("triton", "cuda"):
        return []
    return bucket_sizes(min(args.max_num_seqs, args.max_num_batched_tokens))


class Runner:
    def __init__(self, config: EngineConfig, model: Model, media: EncoderCache, num_pages: int) -> None:
        spec = model.family.decoder
        self._decoder = model.decoder
        self._pages: list[list[int]] = []
        self._table = torch.empty(0)
        self._media = media
        self._num_axes = spec.rotary.num_axes
        self._vocab_size = spec.vocab_size
        self._cache = model.kernels.allocate_cache(
            spec.num_layers, num_pages, spec.num_kv_heads, spec.head_size, config.precision.kv_cache
        )
        self._draws = Draws()
        self._device_steps = None
        if model.kernels.device.type != "cpu":
            with torch.inference_mode():
                buckets = graph_buckets(config, model)
                self._device_steps = DeviceSteps(model, self._cache, buckets, config.plan.max_model_len)

    def run(self, chunks: list[Chunk]) -> RowSampler | BatchSampler:
        """Its rows are the wanted logits of each chunk in turn. Chunks that share an adapter should lie together."""
        inputs = self._gather(chunks)
        if not any(chunk.sequence.request.awaited_state is not None for chunk in chunks):
            return self._run(chunks, inputs)
        states: list[Tensor] = []
        sampler = self._run(chunks, inputs._replace(states=states))
        rows = ((chunk.sequence.request, index) for chunk in chunks for index in range(chunk.first_logits, chunk.stop))
        for row, (request, index) in enumerate(rows):
            if index == request.awaited_state:
                request.state = states[0][row].clone()
        return sampler

    def _run(self, chunks: list[Chunk], inputs: StepInputs) -> RowSampler | BatchSampler:
        if self._device_steps is None:
            return RowSampler(self._decoder(self._step_on_cpu(inputs), self._cache))
        sampler = BatchSampler(chunks, self._vocab_size, self._draws)
        sampler.choose(*self._device_steps.run(inputs, sampler.arrays))
        return sampler

    def _gather(self, chunks: list[Chunk]) -> StepInputs:
        token_ids: list[int] = []
        positions: list[int] = []
        long_rotary: list[bool] = []
        slots: list[int] = []
        output_rows: list[int] = []
        media_rows: list[tuple[int, Tensor]] = []
        groups, query_starts = [], [0]
        for variant, members in groupby(chunks, key=lambda chunk: chunk.sequence.request.variant):
            first_token, first_output = len(slots), len(output_rows)
            for chunk in members:
                sequence, start, stop, first_logits = chunk
                offset, pages = len(slots) - start, sequence.pages
                token_ids += sequence.token_ids[start:stop]
                positions += self._positions(chunk)
                long_rotary += [sequence.long_rotary] * (stop - start)
                slots += [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(start, stop)]
                output_rows += range(first_logits + offset, stop + offset)
                if start < sequence.prompt_length:
                    media_rows += self._media_rows(chunk, offset)
                query_starts.append(len(slots))
            tokens, outputs = slice(first_token, len(slots)), slice(first_output, len(output_rows))
            groups.append((variant.decoder, tokens, outputs))
        return StepInputs(
            token_ids=token_ids,
            positions=positions,
            long_rotary=long_rotary,
            slots=slots,
            query_starts=query_starts,
            lengths=[chunk.stop for chunk in chunks],
            pages=[chunk.sequence.pages for chunk in chunks],
            output_rows=output_rows,
            media_rows=media_rows,
            groups=groups,
        )

    def _step_on_cpu(self, inputs: StepInputs) -> Step:
        if inputs.pages != self._pages:  # decoding changes them only once in a page's worth of steps
            self._table = torch.from_numpy(page_table(inputs.pages))
            self._pages = [own.copy() for own in inputs.pages]
        return Step(
            media_rows=inputs.media_rows,
            positions=inputs.positions,
            long_rotary=inputs.long_rotary,
            batch=PagedBatch(
                query_starts=_tensor(inputs.query_starts),
                lengths=_tensor(inputs.lengths),
                page_table=self._table,
                slots=_tensor(inputs.slots),
            ),
            output_rows=_tensor(inputs.output_rows),
            groups=[
                Group(modules, _tensor(inputs.token_ids[tokens], np.int64), tokens, outputs)
                for modules, tokens, outputs in inputs.groups
            ],
            states=inputs.states,
        )

    def _media_rows(self, chunk: Chunk, offset: int) -> list[tuple[int, Tensor]]:
        found = []
        for span in chunk.sequence.spans_within(chunk.start, chunk.stop):
            start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
            first = span.first_row + start - span.start
            found.append((start + offset, self._media.rows(chunk.sequence, span.item)[first : first + stop - start]))
        return found

    def _positions(self, chunk: Chunk) -> list[int]:
        sequence, start, stop, _ = chunk
        prompt, length = sequence.request.prompt, sequence.prompt_length
        known: list[int] = prompt.positions[start:stop].ravel().tolist() if start < length else []
        shift = prompt.next_position - length
        return known + [i + shift for i in range(max(start, length), stop) for _ in range(self._num_axes)]


def _tensor(values: ArrayLike, dtype: DTypeLike = np.int32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))
