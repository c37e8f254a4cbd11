"""Holding a plugin to a reference, stage by stage, so that a fault is named where it begins."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import Frontend
from omnizoo.log import logger
from omnizoo.testing.contract import ContractError
from omnizoo.testing.packs import read_pack
from omnizoo.testing.stages import Comparison, Difference
from omnizoo.testing.traces import Case, Trace

_STAGES = ("token ids", "pixels", "features", "positions", "layers", "logits")


def compare_with_transformers(
    model_folder: str | os.PathLike[str],
    messages_or_prompt: Any,
    *,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    processor: Any = None,
    **engine_options: Any,
) -> str:
    """Run one request through transformers and through the plugin, and say what agrees.

    Raises `ContractError` for the first stage that differs. `processor` stands in for the checkpoint's own.
    """
    from omnizoo.testing.transformers_trace import Reference

    reference = Reference(model_folder, processor)
    case = reference.case(messages_or_prompt, mm_processor_kwargs)
    return _compare(reference.folder, [(case, reference.trace(case))], engine_options)


def compare_with_pack(pack_folder: str | os.PathLike[str], **engine_options: Any) -> str:
    """Like `compare_with_transformers`, for each case that `record_pack` recorded."""
    folder = Path(pack_folder).expanduser()
    return _compare(folder / "model", read_pack(folder), engine_options)


def _compare(model: Path, cases: Sequence[tuple[Case, Trace]], engine_options: Mapping[str, Any]) -> str:
    with Frontend(EngineArgs(str(model), **{"dtype": "float32", "max_logprobs": -1, **engine_options})) as front:
        return "\n".join(_judged(f"Case {n}", front, *case) for n, case in enumerate(cases))


def _judged(label: str, front: Frontend, case: Case, expected: Trace) -> str:
    """A plugin for contract 1.0 fails only by the tolerances of that time, and is told what the present ones find."""
    try:
        return _report(label, Comparison(front, case, expected))
    except ContractError as strict:
        config = front.config
        if config.plugins.claim(config.checkpoint, config.args.plugin)[0].contract != (1, 0):
            raise
        try:
            report = _report(label, Comparison(front, case, replace(expected, stream_sketches=None), is_strict=False))
        except ContractError:
            raise strict from None
        logger.warning("%s", warning := f"A plugin for contract 1.1 would fail here. {strict}")
        return f"{report} {warning}"


def _report(label: str, comparison: Comparison) -> str:
    agreed: list[str] = []
    try:
        agreed.extend(comparison.agreeing_stages())
    except Difference as found:
        before = f" Before that, these agree: {', '.join(agreed)}." if agreed else ""
        problem = f"{label} first differs in its {found.stage}: {found}.{before} Look at {found.suspect}."
        raise ContractError(problem) from None
    gaps = ", ".join(f"{name} {gap:.1g}" for name, gap in comparison.largest_gaps.items())
    left_out = [stage for stage in _STAGES if stage not in (*agreed, *comparison.largest_gaps)]
    report = f"{label} agrees in {', '.join(agreed)}. Largest differences: {gaps}."
    return report + (f" Not compared: {', '.join(left_out)}." if left_out else "")
