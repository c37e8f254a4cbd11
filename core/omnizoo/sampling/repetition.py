"""Noticing that an answer is looping: its last tokens are one pattern, again and again."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omnizoo.plugin import DocumentFormat
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling_params import RepetitionDetectionParams, SamplingParams

# Ending a true answer loses text, and letting a loop run on loses only time. So these lie well beyond real pages,
# with their dot leaders, refrains, and tables of up to a hundred equal rows or columns.
_USUAL = RepetitionDetectionParams(max_pattern_size=400, min_count=8)
_FEWEST_TOKENS = 400
_MIN_COUNT_IN_TABLES = 128
_LONGEST_BATCH = 256


class LoopDetector:
    """Compares tokens in batches: one waits for as long as no loop could be complete."""

    def __init__(
        self,
        params: RepetitionDetectionParams,
        fewest_tokens: int = 0,
        is_table: Callable[[Sequence[int]], bool] = lambda _: False,
    ) -> None:
        self._is_table = is_table
        self._sizes = sizes = np.arange(1, params.max_pattern_size + 1)
        self._recent = np.full(len(sizes), -1, np.int32)
        """The latest token first."""
        self._runs = np.zeros_like(sizes)
        """For each size, how many tokens in a row have equalled the one that far back."""
        needed = np.maximum(sizes * params.min_count, fewest_tokens) - sizes
        self._usual = np.where(sizes < params.min_pattern_size, np.iinfo(sizes.dtype).max, needed)
        self._needed = self._usual.copy()
        self._longest_batch = self._batch_size = min(int(self._usual.min()), _LONGEST_BATCH)
        self._batch: list[int] = []

    def add(self, token: int) -> tuple[int, int] | None:
        """The pattern's size and count, if the answer now ends in a loop."""
        self._batch.append(token)
        if len(self._batch) < self._batch_size:
            return None
        self._compare_batch()
        loop = self._find_loop()
        self._batch_size = min(int((self._needed - self._runs).min()), self._longest_batch)
        return loop

    def _compare_batch(self) -> None:
        count, tokens = len(self._batch), np.concatenate([np.array(self._batch[::-1], np.int32), self._recent])
        differs = sliding_window_view(tokens[1:], count) != tokens[:count]
        is_broken = differs.any(1)
        self._runs = np.where(is_broken, differs.argmax(1), self._runs + count)
        np.copyto(self._needed, self._usual, where=is_broken)
        self._recent, self._batch = tokens[:-count], []

    def _find_loop(self) -> tuple[int, int] | None:
        for index in np.flatnonzero(self._runs >= self._needed):
            size = int(self._sizes[index])
            count = int(self._runs[index]) // size + 1
            if count >= _MIN_COUNT_IN_TABLES or not self._is_table(self._recent[:size][::-1].tolist()):
                return size, count
            self._needed[index] = size * (_MIN_COUNT_IN_TABLES - 1)
        return None


def loop_detector(
    params: SamplingParams, document: DocumentFormat | None, tokenizer: PromptTokenizer
) -> LoopDetector | None:
    wanted = params.repetition_detection
    if isinstance(wanted, RepetitionDetectionParams):
        return LoopDetector(wanted) if wanted.max_pattern_size else None
    if wanted is None:  # whoever ignores the model's end wants every token, and a grammar may demand repeats
        wanted = bool(document and not params.ignore_eos and not params.structure)
    marks = (document or DocumentFormat).table_marks
    return LoopDetector(_USUAL, _FEWEST_TOKENS, partial(_has_mark, tokenizer, marks)) if wanted else None


def _has_mark(tokenizer: PromptTokenizer, marks: Sequence[str], pattern: Sequence[int]) -> bool:
    text = tokenizer.decode([*pattern, *pattern], False)  # twice, since the pattern may begin inside a mark
    return any(mark in text for mark in marks)
