"""Keeping a GPU busy: the next step is launched before the host has seen this one's tokens."""

from itertools import compress

from torch import Tensor

from omnizoo.engine.runner import Launched, Runner
from omnizoo.engine.scheduler import Scheduler


class Overlap:
    """Only the decoder runs ahead. Sampling waits for the commit, so penalties and grammars know every earlier token.

    Like a wrong draft, a step that is dropped has changed nothing that anybody can find.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._next: Launched | None = None

    def launch_after(self, step: Launched, tokens: Tensor) -> None:
        """`tokens` has one for each of the step's outputs. A fault is left for the next step to meet by itself."""
        if chunks := self._scheduler.plan_ahead(step.chunks):
            try:
                self._next = self._runner.launch_after(step, tokens, chunks)
            except Exception:
                self._scheduler.drop_ahead(chunks)

    def take(self) -> Launched | None:
        """What is left of that step, now that some of its sequences may have ended or been preempted."""
        step, self._next = self._next, None
        left, self._scheduler.ahead = self._scheduler.ahead, set()
        if not (step and left):
            return None
        if len(left) == len(step.chunks):
            return step
        is_left = [chunk.sequence in left for chunk in step.chunks]
        return Launched([*compress(step.chunks, is_left)], [*compress(step.firsts, is_left)], step.hidden, step.logits)

    def drop(self) -> None:
        if step := self.take():
            self._scheduler.drop_ahead(step.chunks)
