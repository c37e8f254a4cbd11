"""Holding a family to the contract, with no expected values."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from omnizoo.plugin import AnyModality
from omnizoo.testing.answers import check_back_ends, check_caches, check_chunking
from omnizoo.testing.encoders import check_batch_mates, check_encoder
from omnizoo.testing.geometry import check_cache_key, check_dummy, check_layout
from omnizoo.testing.imports import check_imports
from omnizoo.testing.subject import Subject
from omnizoo.testing.tensors import check_tensors
from omnizoo.testing.user_text import check_user_text
from omnizoo.testing.violation import Skip, Violation
from omnizoo.types import InputError


class ContractError(AssertionError):
    """A plugin breaks the contract. Each line names a check, the member at fault and the input."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    check: str
    failures: tuple[Violation, ...] = ()
    skipped: str | None = None


def check_plugin(model: Any, **engine_options: Any) -> None:
    """Run every check on the plugin that serves this checkpoint, and raise `ContractError` if any fails.

    `model` and the options are those of `LLM`. A checkpoint that does not load raises as it does there.
    """
    failures = [(o.check, failure) for o in run_checks(model, engine_options) for failure in o.failures]
    if failures:
        lines = "".join(f"\n  {check}: {failure}" for check, failure in failures)
        cause = next((failure.__cause__ for _, failure in failures if failure.__cause__), None)
        raise ContractError(f"The plugin for {model} breaks the contract.{lines}") from cause


def run_checks(model: Any, engine_options: dict[str, Any]) -> Iterator[Outcome]:
    """Cheapest first. A fault that stops several checks is reported by the first."""
    if engine_options.get("dtype", "float32") != "float32" or engine_options.get("quantization"):
        raise InputError("The checks compare results in float32. Leave out dtype and quantization.")
    with closing(Subject(model, engine_options | {"dtype": "float32"})) as subject:
        yield from _outcomes(subject)


def _outcomes(subject: Subject) -> Iterator[Outcome]:
    def each_kind(check: Callable[[Subject, AnyModality], None]) -> list[Callable[[], None]]:
        return [partial(check, subject, modality) for modality in subject.modalities]

    def once(check: Callable[[Subject], None]) -> list[Callable[[], None]]:
        return [partial(check, subject)]

    # Each with the checks that must pass for its own result to mean anything.
    checks = {
        "imports": (once(check_imports), ()),
        "layout": (each_kind(check_layout), ()),
        "dummy": (each_kind(check_dummy), ("layout",)),
        "cache key": (each_kind(check_cache_key), ("layout",)),
        "user text": (once(check_user_text), ("layout",)),
        "encoder": (each_kind(check_encoder), ("layout",)),
        "batch-mates": (each_kind(check_batch_mates), ("encoder",)),
        "caches": (once(check_caches), ("encoder",)),
        "chunking": (once(check_chunking), ("encoder",)),
        "back ends": (once(check_back_ends), ("encoder",)),
        "tensors": (once(check_tensors), ("encoder",)),
    }
    failed: dict[str, str] = {}
    if subject.plugin.contract >= (1, 1):  # before that, a plugin could not say which keys it handles
        yield Outcome(check="config", failures=tuple(map(_ignored, subject.family.decoder.unhandled_keys)))
    for name, (runs, needs) in checks.items():
        if cause := next((failed[need] for need in needs if need in failed), None):
            failed[name] = cause
            yield Outcome(check=name, skipped=f"{cause} must pass first")
            continue
        outcome = _run(name, runs)
        if outcome.failures:
            failed[name] = name
        yield outcome


def _ignored(key: str) -> Violation:
    problem = (
        "it changes the result, and is ignored. "
        f"Give from_config the field that says the same, or apply the key yourself and pass handles=({key!r},)."
    )
    return Violation("DecoderSpec.from_config", f"the config's {key}", problem)


def _run(name: str, runs: list[Callable[[], None]]) -> Outcome:
    failures, skipped = [], None if runs else "the engine takes no media"
    for run in runs:
        try:
            run()
        except Violation as violation:
            failures.append(violation)
        except Skip as reason:
            skipped = str(reason)
    return Outcome(check=name, failures=tuple(failures), skipped=skipped)
