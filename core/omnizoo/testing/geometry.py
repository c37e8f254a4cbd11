"""The checks that are arithmetic alone, and so run on thousands of sizes."""

import dataclasses
from contextlib import suppress

from omnizoo.media.settings import MediaLimits
from omnizoo.plugin import AnyModality, Budget, Layout, Limit, Rows
from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.prompt.limits import largest_allowed
from omnizoo.testing.samples import Sample, sizes_within, small_sizes, with_changes
from omnizoo.testing.subject import Subject
from omnizoo.testing.violation import Violation, blame, member_of
from omnizoo.types import InputError

_NUM_SIZES = 60
_SIDES = [{"width": 640, "height": 480}, {"width": 301, "height": 1999}, {"width": 100, "height": 70}]
_LIMITS = {
    "image": [{}, *_SIDES],
    "video": [{}, _SIDES[0], {"num_frames": 4}, {"num_frames": 7, **_SIDES[1]}, {"num_frames": 16, **_SIDES[2]}],
    "audio": [{}, {"length": 20_001}, {"length": 700_000}],
}


def check_layout(subject: Subject, modality: AnyModality) -> None:
    member = member_of(modality, "layout")
    for sample in subject.samples(modality, sizes_within(modality.kind, Limit(), _NUM_SIZES)):
        if (layout := sample.layout()) is None:
            continue
        if layout.num_rows < 1 or min(layout.piece_costs, default=0) < 1:
            found = f"num_rows={layout.num_rows} and piece_costs={layout.piece_costs}"
            raise Violation(member, sample, f"it gives {found}. Both must be positive; refuse a size with InputError.")
        _check_replacement(subject, sample, layout)
        budget = Budget(max_rows=layout.num_rows // 2 + 1)
        if (smaller := sample.layout(budget)) and budget.allows(smaller) and smaller.num_rows < layout.num_rows:
            if not smaller.warnings:
                problem = f"it shrinks {layout.num_rows} rows to {smaller.num_rows}, and `warnings` does not say so."
                raise Violation(member, f"{sample}, {budget}", problem)
            _check_replacement(subject, sample, smaller)


def check_dummy(subject: Subject, modality: AnyModality) -> None:
    member = member_of(modality, "dummy")
    for declared in _LIMITS[modality.kind]:
        limit = Limit(**declared)
        bounds_rows = modality.kind == "image" or limit.num_frames or limit.length
        worst: dict[str, list[Layout]] = {}
        for sample in subject.samples(modality, sizes_within(modality.kind, limit, _NUM_SIZES)):
            given = f"the limit {declared}{with_changes(sample.changes)}"
            if (layout := sample.layout()) is None:
                continue
            if given not in worst:
                with blame(member, given):
                    sizes = modality.dummy(limit, sample.options)
                    worst[given] = [modality.layout(size, sample.options, Budget()) for size in sizes]
                for size in sizes:
                    if largest_allowed(size, modality, MediaLimits()) != size:
                        problem = f"{size} exceeds the default media_limits. Give the smallest of the costliest sizes."
                        raise Violation(member, given, problem)
            rows = max((dummy.num_rows for dummy in worst[given]), default=0)
            if bounds_rows and layout.num_rows > rows:
                raise Violation(member, given, f"it has {rows} rows at most, but {sample.size} has {layout.num_rows}.")
            most = max((cost for dummy in worst[given] for cost in dummy.piece_costs), default=0)
            if (cost := max(layout.piece_costs, default=0)) > most:
                raise Violation(
                    member, given, f"its largest piece costs {most}, but one of {sample.size} costs {cost}."
                )


def check_cache_key(subject: Subject, modality: AnyModality) -> None:
    options = modality.options
    for name in dir(type(options)):
        if isinstance(getattr(type(options), name, None), dataclasses.Field):
            problem = "it is not a field. Put @dataclass(frozen=True, kw_only=True) on the class."
            raise Violation(member_of(options, name), "any request", problem)
    for size in small_sizes(modality.kind)[:3]:
        samples = list(subject.samples(modality, [size]))
        media, seen = samples[0].media(), dict[bytes, Sample]()
        for sample in samples:
            given = PromptInput(media=[MediaInput(kind=modality.kind, payload=media, options=sample.changes)])
            with blame(member_of(modality, "layout"), sample), suppress(InputError):
                [[item]], [[again]] = (subject.config.items.read(given).values() for _ in range(2))
                if item.key != again.key:
                    problem = f"its repr differs from call to call, so nothing is ever cached: {item.layout}"
                    raise Violation(member_of(modality, "layout"), sample, problem)
                if (other := seen.setdefault(item.key, sample)).options is not sample.options:
                    name = next(iter(sample.changes))
                    problem = f"it has the cache key of the {other}. Keep the option in the repr of its class."
                    raise Violation(member_of(options, name), sample, problem)


def _check_replacement(subject: Subject, sample: Sample, layout: Layout) -> None:
    if sample.modality.is_cross_attended:
        return
    member, axes = member_of(sample.modality, "replace"), subject.family.decoder.rotary.num_axes
    tokenizer = subject.builder.tokenizer
    with blame(member, sample):
        runs = [part for part in sample.modality.replace(layout, 0) if isinstance(part, Rows)]
        for token in {run.token for run in runs}:
            tokenizer.added_token_id(token)
    if (count := sum(run.count for run in runs)) != layout.num_rows:
        raise Violation(member, sample, f"it places {count} rows, but layout has {layout.num_rows}.")
    for run in runs:
        if run.positions is not None:
            shape = list(run.positions.shape)
            if shape not in ([run.count], [1, run.count], [axes, run.count]) or run.positions.is_floating_point():
                found = f"{run.positions.dtype} of shape {shape}"
                raise Violation(
                    member, sample, f"its positions are {found}, not integers of shape {[axes, run.count]}."
                )
