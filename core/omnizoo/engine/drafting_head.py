"""Drafts from a checkpoint's own head.

Slot t of the head's cache is made of the decoder's hidden state at token t, and of token t + 1. So the last slot of a
shared page follows whoever filled it: where two prompts part just there, that one slot can sway a draft of the second.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from omnizoo.blocks.drafting import HIDDEN
from omnizoo.blocks.head import Output
from omnizoo.engine.proposer import Draft, Proposer
from omnizoo.engine.scheduler import Chunk
from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE, Cache
from omnizoo.log import logger
from omnizoo.model.batch import Feed, build_batch
from omnizoo.model.device import upload
from omnizoo.model.loading.formats import Formats, own_quantization
from omnizoo.model.model import Model
from omnizoo.startup.config import EngineConfig

MediaRows: TypeAlias = list[tuple[int, Tensor]]
_CHANCES = (0.1, 0.3, 0.5, 0.7, 0.9)
"""The head's own probability for its token is rounded to one of these."""


class _Rows(NamedTuple):
    """Consecutive hidden states of a sequence, from token `start` on."""

    start: int
    stop: int
    hidden: list[Tensor]


class HeadProposer(Proposer):
    """While it is not asked, it does only what a later draft needs: the keys and values of each page that fills."""

    def __init__(self, config: EngineConfig, model: Model, cache: Cache) -> None:
        formats = Formats(config.family.decoder, config.precision.matrices, own_quantization(config.args))
        self.token_cost = config.blueprint.drafting_cost(formats)
        self._decoder, self._modules, self._device = model.decoder, model.base.decoder, model.kernels.device
        self._cache, self._max_rows = cache, config.args.max_num_batched_tokens
        self._stepped: dict[Sequence, tuple[Tensor, MediaRows]] = {}
        self._tails: dict[Sequence, _Rows] = {}
        """Those whose slots are still to be written, and always the latest, from which a draft begins."""

    def take(self, stepped: dict[Sequence, tuple[Tensor, MediaRows]]) -> None:
        """For each sequence of a step: the hidden states of all its rows, and the features of the tokens after them."""
        self._stepped = stepped

    def follow(self, chunks: list[Chunk], hidden: Tensor | None) -> None:
        stepped, self._stepped = self._stepped, {}
        feeds, states = [], []
        for sequence, start, *_ in chunks:
            if (stop := min(sequence.num_computed, len(sequence.token_ids) - 1)) <= start:
                continue  # it has failed
            rows, media_rows = stepped[sequence]
            tail = self._tails.get(sequence)
            if tail is None or tail.stop != start or start < sequence.prompt_length:
                tail = _Rows(start, start, [])
            tail = _Rows(tail.start, stop, [*tail.hidden, rows[: stop - start].clone()])
            is_published, is_long = stop // PAGE_SIZE > start // PAGE_SIZE, stop - tail.start > self._share
            if is_published or is_long or start < sequence.prompt_length:
                feed = self._feed(sequence, tail.start, sequence.token_ids[tail.start + 1 : stop + 1], 0)
                feeds.append(feed._replace(media_rows=media_rows))
                states += tail.hidden
                tail = _latest(tail)
            self._tails[sequence] = tail
        if feeds:
            self._run(feeds, states)

    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, Draft]:
        tails = {
            sequence: tail
            for sequence, count in wanted.items()
            if count and (tail := self._tails.get(sequence)) and sequence.prompt_length <= tail.stop
            if tail.stop == len(sequence.token_ids) - 1
        }
        drafts = {sequence: Draft([], []) for sequence in tails}
        feeds = {s: self._feed(s, tail.start, s.token_ids[tail.start + 1 :], 1) for s, tail in tails.items()}
        states = [rows for tail in tails.values() for rows in tail.hidden]
        while feeds and (output := self._run([*feeds.values()], states)):
            hidden, logits = output
            assert hidden is not None
            shares, tokens = logits.softmax(-1).nan_to_num_().max(-1)
            asked, feeds, states = feeds, {}, []
            for sequence, row, token, share in zip(asked, hidden, tokens.tolist(), shares.tolist(), strict=True):
                draft = drafts[sequence]
                draft.tokens.append(token)
                draft.chances.append(min(_CHANCES, key=lambda chance: abs(chance - share)))
                if len(draft.tokens) < wanted[sequence]:
                    feeds[sequence] = self._feed(sequence, tails[sequence].stop + len(draft.tokens) - 1, [token], 1)
                    states.append(row[None])
        self._tails |= {sequence: _latest(tail) for sequence, tail in tails.items()}
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._tails.pop(sequence, None)

    @property
    def _share(self) -> int:
        """How many rows a sequence may leave unwritten, so that all of them together fit into one step."""
        return self._max_rows // max(len(self._tails), 1)

    def _feed(self, sequence: Sequence, start: int, next_tokens: list[int], num_outputs: int) -> Feed:
        positions = sequence.positions(start, start + len(next_tokens))
        return Feed(self._modules, start, next_tokens, positions, sequence.long_rotary, sequence.pages, num_outputs)

    def _run(self, feeds: list[Feed], states: list[Tensor]) -> Output | None:
        """No answer depends on the head, so its failure is no request's."""
        batch = build_batch(feeds)
        try:
            placed = replace(batch, arrays=upload(batch.arrays, self._device), carried={HIDDEN: torch.cat(states)})
            return self._decoder(placed, self._cache)
        except Exception as error:
            logger.warning("The drafting head failed with %r, which costs only time.", error)
            return None


def _latest(rows: _Rows) -> _Rows:
    return _Rows(rows.stop - 1, rows.stop, [rows.hidden[-1][-1:].clone()])
