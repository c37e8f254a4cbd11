"""The plugin under test, with the few small items that are worth encoding and the engines that run them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import Frontend
from omnizoo.log import logger
from omnizoo.outputs import RequestOutput
from omnizoo.plugin import AnyModality, Layout
from omnizoo.prompt.messages import read_chat
from omnizoo.startup.config import configure
from omnizoo.startup.prompting import prompt_builder
from omnizoo.testing.samples import Sample, option_changes, small_sizes
from omnizoo.testing.violation import Violation, blame, member_of
from omnizoo.types import AudioSize, InputError, Size

_AFFORDABLE_COST = 3000
"""Encoder tokens in all of a modality's small samples, beyond those that no check can do without."""
_MOST_SAMPLES = 6


class Subject:
    def __init__(self, model: Any, engine_options: dict[str, Any]) -> None:
        self._args = EngineArgs(model=model, **engine_options)
        self.config = configure(self._args)
        self.family = self.config.family
        with _silent_below(logging.ERROR):  # all of it has been said
            self.plugin, _ = self.config.plugins.claim(self.config.checkpoint, self._args.plugin)
        self.builder = prompt_builder(self.config)
        self.modalities = [modality for modality in self.family.modalities if modality.kind in self.config.worst_cases]
        self._engine: tuple[dict[str, Any], Frontend] | None = None
        self.usual_kernels: str | None = None
        self.usual_answers: dict[Sample | None, RequestOutput] = {}
        """From the engine with no option changed."""

    def engine(self, **changes: Any) -> Frontend:
        """It replaces the engine before it, so that a large model is in memory once."""
        if self._engine is None or self._engine[0] != changes:
            self.close()
            # By default only one back end drafts, which would put a fault of chunking down to the back ends.
            args = replace(self._args, speculative_config=self._args.speculative_config or False, **changes)
            with _silent_below(logging.WARNING):
                self._engine = changes, Frontend(args)
            if not changes:
                self.usual_kernels = self._engine[1].model.kernels.name
        return self._engine[1]

    def close(self) -> None:
        if self._engine:
            self._engine[1].shutdown()
        self._engine = None

    def samples(self, modality: AnyModality, sizes: list[Size]) -> Iterator[Sample]:
        """Each size under each change of options."""
        usual = self.config.items.options(modality.options, [])
        with blame(member_of(usual, "normalize"), "other values of its options"):
            variants = [(usual.updated(changes), changes) for changes in option_changes(usual)]
        return (Sample(modality, size, options, changes) for options, changes in variants for size in sizes)

    def small_samples(self, modality: AnyModality) -> dict[Sample, Layout]:
        """The cheapest item, a second one, one of several pieces, and then other shapes while they stay cheap."""
        layouts = self._runnable(modality)
        if not layouts:
            raise Violation(
                member_of(modality, "layout"), ", ".join(map(str, small_sizes(modality.kind))), "all refused."
            )

        def cost(sample: Sample) -> int:
            return sum(layouts[sample].piece_costs)

        def shape(sample: Sample) -> tuple[object, ...]:
            return layouts[sample].num_rows, layouts[sample].piece_costs

        by_cost = sorted(layouts, key=cost)
        second = [sample for sample in by_cost if sample.size != by_cost[0].size]
        several = [sample for sample in by_cost if len(layouts[sample].piece_costs) > 1]
        chosen = list(dict.fromkeys([by_cost[0], *second[:1], *several[:1]]))
        for sample in sorted(by_cost, key=lambda sample: bool(sample.changes)):
            is_new = shape(sample) not in map(shape, chosen)
            if is_new and len(chosen) < _MOST_SAMPLES and sum(map(cost, [*chosen, sample])) <= _AFFORDABLE_COST:
                chosen.append(sample)
        return {sample: layouts[sample] for sample in chosen}

    @cached_property
    def chats(self) -> bool:
        """False for a base model, which has neither a chat template nor a `render` of its own."""
        if self.config.plan.cross_cache_items and self.family.prompt_format.checkpoint_template is None:
            return False
        try:
            self.builder.build(read_chat([{"role": "user", "content": "Hello"}]))
        except Exception as error:
            return "no chat template" not in str(error)
        return True

    def _runnable(self, modality: AnyModality) -> dict[Sample, Layout]:
        layouts = {}
        for sample in self.samples(modality, small_sizes(modality.kind)):
            with blame(member_of(modality, "layout"), sample), suppress(InputError):
                if isinstance(sample.size, AudioSize):
                    self.config.limits.check_length(sample.size)
                layout = self.config.limits.layout(modality, sample.size, sample.options)
                if modality.is_cross_attended or layout.num_rows < self.config.plan.max_model_len * 0.8:
                    layouts[sample] = layout
        return layouts


@contextmanager
def _silent_below(level: int) -> Iterator[None]:
    """Several engines start, and their memory plans would bury the results."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno >= level

    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def chat_part(sample: Sample) -> dict[str, Any]:
    kind = sample.modality.kind
    return {"type": kind, kind: sample.media(), **sample.changes}
