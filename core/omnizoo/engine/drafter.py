"""Which sequences get a draft, from which proposer, and how long. The clock has no say, so every run drafts alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import eq
from typing import NamedTuple

from torch import Tensor

from omnizoo.blocks.experts import Experts
from omnizoo.engine.lookup import ExpectedLookup, PastLookup
from omnizoo.engine.proposer import Draft, ForcedTokens, Proposer
from omnizoo.engine.scheduler import Chunk, Scheduler
from omnizoo.engine.sequence import Sequence
from omnizoo.log import logger
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.working_memory import logit_rows

_ROW_COST = 0.3
"""Of one more row, as a share of reading weights of one byte each. About twice what a CPU with AVX-512 takes."""
_EXPERT_ROW_COST = 0.4
"""A row also reads experts that no other row does."""
_MOST_LOSS = 0.02
"""The share of a sequence's time that wrong lookups may take, beyond one step."""
_PROBING_SHARE = 0.01
"""Of the time, spent on learning whether a model's drafts have begun to pay."""
_FIRST_WEIGHT, _LAST_WEIGHT = 4, 24
"""In how many outcomes an estimate counts: a proposer's own, and one that is no longer new."""


class _Odds:
    """How often the tokens were right for which a proposer stated each chance."""

    def __init__(self) -> None:
        self._estimates: dict[float, tuple[float, int]] = {}

    def __getitem__(self, stated: float) -> float:
        return self._estimates[stated][0] if stated in self._estimates else stated

    def learn(self, draft: Draft, sampled: list[int]) -> None:
        """Tokens that were not fed count too, so that learning costs no rows."""
        for token, stated, right in zip(*draft, sampled, strict=False):
            chance, weight = self._estimates.get(stated, (stated, _FIRST_WEIGHT))
            chance += ((token == right) - chance) / (weight + 1)
            self._estimates[stated] = chance, min(weight + 1, _LAST_WEIGHT)
            if token != right:
                return


@dataclass
class _Record:
    """How one sequence's drafts have fared."""

    odds: defaultdict[Proposer, _Odds] = field(default_factory=lambda: defaultdict(_Odds))
    credit: float = 1.0
    """The time that drafts have saved it, in tokens, and what they may lose. Only so much is put at stake."""


class _Offer(NamedTuple):
    gain: float = 0.0
    """The time that these tokens are expected to save, in tokens."""
    tokens: tuple[int, ...] = ()


class Drafter:
    """A step of `rows` rows is taken to cost `1 + row_cost * rows`.

    The share of that which is spent on rows is the price of a drafted token, which is fed if its chance of being
    accepted is higher. So a sequence that runs alone takes long odds, and a full batch only what is all but certain.
    """

    def __init__(self, config: EngineConfig, scheduler: Scheduler, longest: int, head: Proposer | None) -> None:
        self.counts: Counter[str] = Counter()
        self._scheduler, self._longest, self._head = scheduler, longest, head
        self._vocab_size, self._row_cost = config.family.decoder.vocab_size, _row_cost(config)
        self._most_rows, self._most_outputs = config.args.max_num_batched_tokens, logit_rows(config.args)
        self._proposers = [ForcedTokens(), ExpectedLookup(), PastLookup(), *([head] if head else [])]
        self._records: defaultdict[Sequence, _Record] = defaultdict(_Record)
        self._head_odds, self._head_chance, self._probing_budget = _Odds(), 0.7, 0.0
        self._price = 0.0
        self._proposed: list[tuple[Sequence, int, Draft, _Odds]] = []
        """In this step, each with the place of its first token."""

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """To those that decode, from the rows that the step has left."""
        decoding = [c.sequence for c in chunks if c.sequence.num_left == 1 and c.sequence.completion.token_ids]
        num_rows = sum(chunk.stop - chunk.start for chunk in chunks)
        spare = min(self._most_rows - num_rows, self._most_outputs - sum(len(chunk.outputs) for chunk in chunks))
        share = min(self._longest, spare // max(len(decoding), 1))
        wanted = {sequence: count for sequence in decoding if (count := min(share, sequence.longest_draft)) > 0}
        self._price, self._proposed = 1 - 1 / (1 + self._row_cost * num_rows), []
        best = dict.fromkeys(wanted, _Offer())
        for proposer in self._proposers if wanted else ():
            asked = self._worth_asking(proposer, wanted, best, num_rows) if proposer is self._head else wanted
            with self._surviving(proposer):
                for sequence, draft in proposer.propose(asked).items() if asked else ():
                    best[sequence] = max(best[sequence], self._offer(proposer, sequence, draft))
        drafts = {sequence: offer.tokens for sequence, offer in best.items() if offer.tokens}
        return [self._scheduler.with_draft(c, drafts[c.sequence]) if c.sequence in drafts else c for c in chunks]

    def follow(self, chunks: list[Chunk], hidden: Tensor | None) -> None:
        """After a step's commit."""
        for sequence, _, stop, outputs, tokens in chunks:
            num_accepted = sum(map(eq, tokens, sequence.token_ids[stop:]))
            self._records[sequence].credit += num_accepted - self._price * len(tokens) + _MOST_LOSS * bool(outputs)
            if tokens:
                sequence.completion.num_accepted_tokens += num_accepted
                sequence.completion.num_rejected_tokens += len(tokens) - num_accepted
                self.counts.update(drafts=1, draft_tokens=len(tokens), accepted_tokens=num_accepted)
        for sequence, start, draft, odds in self._proposed:
            odds.learn(draft, sampled := sequence.token_ids[start:])
            if odds is self._head_odds and draft.tokens and sampled:
                self._head_chance += ((draft.tokens[0] == sampled[0]) - self._head_chance) / _LAST_WEIGHT
        self._proposed = []
        for proposer in self._proposers:
            with self._surviving(proposer):
                proposer.follow(chunks, hidden)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        for proposer in self._proposers:
            proposer.forget(sequence)

    @contextmanager
    def _surviving(self, proposer: Proposer) -> Iterator[None]:
        """No answer depends on a proposer. One that fails may be in any state, so it is not asked again."""
        try:
            yield
        except Exception:
            logger.exception("%s failed and drafts no more, which costs only time.", type(proposer).__name__)
            self._proposers = [other for other in self._proposers if other is not proposer]
            for sequence in self._records:
                proposer.forget(sequence)

    def _offer(self, proposer: Proposer, sequence: Sequence, draft: Draft) -> _Offer:
        """As much of the draft as is worth its price. A tokenizer may have ids that the model lacks."""
        record, is_head, price = self._records[sequence], proposer is self._head, self._price
        odds = self._head_odds if is_head else record.odds[proposer]
        self._proposed.append((sequence, len(sequence.token_ids), draft, odds))
        count, chance, gain = 0, 1.0, 0.0
        for token, stated in zip(*draft, strict=True):
            chance *= odds[stated]
            if chance <= price or token >= self._vocab_size or (not is_head and (count + 1) * price > record.credit):
                break
            count, gain = count + 1, gain + chance - price
        return _Offer(gain, tuple(draft.tokens[:count]))

    def _worth_asking(
        self, head: Proposer, wanted: dict[Sequence, int], best: dict[Sequence, _Offer], num_rows: int
    ) -> dict[Sequence, int]:
        """The sequences that have no good draft yet, each with the length that promises the most tokens a second."""
        chance = self._head_chance
        lacking = [sequence for sequence in wanted if best[sequence].gain < chance / 2]
        if not lacking:
            return {}

        def rate(length: int) -> float:
            tokens = num_rows + len(lacking) * sum(chance ** (index + 1) for index in range(length))
            return tokens / (1 + self._row_cost * (num_rows + len(lacking) * length) + head.token_cost * length)

        length = max(range(max(wanted.values()) + 1), key=rate)
        self._probing_budget = 0 if length else self._probing_budget + _PROBING_SHARE
        if self._probing_budget >= head.token_cost:
            length, self._probing_budget = 1, 0
        counts = {sequence: self._scheduler.lend_pages(sequence, min(length, wanted[sequence])) for sequence in lacking}
        return {sequence: count for sequence, count in counts.items() if count}


def _row_cost(config: EngineConfig) -> float:
    """The narrower the weights, the sooner arithmetic and not memory sets the pace."""
    blueprint = config.blueprint
    loaded = [blueprint.decoder, *(blueprint.encoders[kind] for kind in config.worst_cases)]
    num_weights = sum(map(math.prod, {n: shape for part in loaded for n, shape in part.shapes.items()}.values()))
    has_experts = any(isinstance(block, Experts) for _, block in blueprint.architecture.blocks)
    return _ROW_COST / min(max(config.plan.weight_bytes / num_weights, 0.5), 2) + has_experts * _EXPERT_ROW_COST
