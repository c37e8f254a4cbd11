"""Drafts by looking up a sequence's last tokens: in text that the answer is likely to repeat, and in its own past."""

from collections.abc import Mapping

from omnizoo.engine.proposer import Draft, Proposer
from omnizoo.engine.sequence import Sequence


class Lookup(Proposer):
    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, Draft]:
        return {}
