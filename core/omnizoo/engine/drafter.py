"""Which sequences get a draft, from which proposer, and how long. The clock has no say, so every run drafts alike."""

import math
from collections import Counter, defaultdict
from itertools import accumulate, takewhile
from operator import mul

from torch import Tensor

from omnizoo.blocks.experts import Experts
from omnizoo.engine.lookup import Lookup
from omnizoo.engine.proposer import Draft, ForcedTokens, Proposer
from omnizoo.engine.scheduler import Chunk, Scheduler
from omnizoo.engine.sequence import Sequence
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.working_memory import logit_rows

_ROW_COST = 0.3
"""Of one more row, as a share of reading weights of one byte each. About twice what a CPU with AVX-512 takes."""
_EXPERT_ROW_COST = 0.4
"""A row also reads experts that no other row does."""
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

    def survival(self, chances: list[float]) -> list[float]:
        """The chance that each token is accepted."""
        return list(accumulate((self[stated] for stated in chances), mul))


class Drafter:
    """A step of `rows` rows is taken to cost `1 + row_cost * rows`.

    A drafted token is fed if its chance of being accepted is above the share of that cost which is spent on rows. So
    a sequence that runs alone takes long odds, and a full batch only what is all but certain.
    """

    def __init__(self, config: EngineConfig, scheduler: Scheduler, longest: int, head: Proposer | None) -> None:
        self.counts: Counter[str] = Counter()
        self._scheduler, self._longest, self._head = scheduler, longest, head
        self._vocab_size, self._row_cost = config.family.decoder.vocab_size, _row_cost(config)
        self._most_rows, self._most_outputs = config.args.max_num_batched_tokens, logit_rows(config.args)
        self._free: list[Proposer] = [ForcedTokens(), Lookup()]
        self._proposers = [*self._free, head] if head else self._free
        self._odds: defaultdict[Sequence, defaultdict[Proposer, _Odds]] = defaultdict(lambda: defaultdict(_Odds))
        self._head_odds, self._head_chance, self._probing_budget = _Odds(), 0.7, 0.0
        self._proposed: list[tuple[Sequence, int, Draft, _Odds]] = []

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """To those that decode, from the rows that the step has left."""
        decoding = [c.sequence for c in chunks if c.sequence.num_left == 1 and c.sequence.completion.token_ids]
        num_rows = sum(chunk.stop - chunk.start for chunk in chunks)
        spare = min(self._most_rows - num_rows, self._most_outputs - sum(len(chunk.outputs) for chunk in chunks))
        share = min(self._longest, spare // max(len(decoding), 1))
        wanted = {sequence: count for sequence in decoding if (count := min(share, sequence.longest_draft)) > 0}
        least_chance = 1 - 1 / (1 + self._row_cost * num_rows)
        best: dict[Sequence, tuple[float, list[int]]] = {}
        self._proposed = []
        for proposer in self._proposers if wanted else ():
            is_head = proposer is self._head
            asked = self._worth_asking(proposer, wanted, best, num_rows) if is_head else wanted
            for sequence, draft in proposer.propose(asked).items() if asked else ():
                odds = self._head_odds if is_head else self._odds[sequence][proposer]
                self._proposed.append((sequence, len(sequence.token_ids), draft, odds))
                gains = [chance - least_chance for chance in odds.survival(draft.chances) if chance > least_chance]
                if (gain := sum(gains)) > best.get(sequence, (0, []))[0]:
                    best[sequence] = gain, list(takewhile(self._vocab_size.__gt__, draft.tokens[: len(gains)]))
        return [self._scheduler.with_draft(c, best[c.sequence][1]) if c.sequence in best else c for c in chunks]

    def follow(self, chunks: list[Chunk], hidden: Tensor | None) -> None:
        """After a step's commit."""
        for chunk in chunks:
            if chunk.draft:
                completion, sampled = chunk.sequence.completion, chunk.sequence.token_ids[chunk.stop :]
                num_accepted = sum(guess == token for guess, token in zip(chunk.draft, sampled, strict=False))
                completion.num_accepted_tokens += num_accepted
                completion.num_rejected_tokens += len(chunk.draft) - num_accepted
                self.counts.update(drafts=1, draft_tokens=len(chunk.draft), accepted_tokens=num_accepted)
        for sequence, start, draft, odds in self._proposed:
            odds.learn(draft, sequence.token_ids[start:])
            if odds is self._head_odds and draft.tokens and len(sequence.token_ids) > start:
                is_right = draft.tokens[0] == sequence.token_ids[start]
                self._head_chance += (is_right - self._head_chance) / _LAST_WEIGHT
        self._proposed = []
        for proposer in self._proposers:
            proposer.follow(chunks, hidden)

    def forget(self, sequence: Sequence) -> None:
        self._odds.pop(sequence, None)
        for proposer in self._proposers:
            proposer.forget(sequence)

    def _worth_asking(
        self, head: Proposer, wanted: dict[Sequence, int], best: dict[Sequence, tuple[float, list[int]]], num_rows: int
    ) -> dict[Sequence, int]:
        """The sequences that have no good draft yet, each with the length that promises the most tokens a second."""
        chance = self._head_chance
        lacking = [sequence for sequence in wanted if best.get(sequence, (0, []))[0] < chance / 2]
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
