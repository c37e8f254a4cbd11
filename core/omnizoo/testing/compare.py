"""Holding a plugin to a reference, stage by stage, so that a fault is named where it begins."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import Frontend
from omnizoo.testing.contract import ContractError
from omnizoo.testing.packed_model import unpacked_model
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
    cases = read_pack(folder)
    with unpacked_model(folder / "model") as model:
        return _compare(model, cases, engine_options)


def _compare(model: Path | str, cases: Sequence[tuple[Case, Trace]], engine_options: Mapping[str, Any]) -> str:
    with Frontend(EngineArgs(str(model), **{"dtype": "float32", "max_logprobs": -1, **engine_options})) as front:
        return "\n".join(_report(f"Case {n}", Comparison(front, *case)) for n, case in enumerate(cases))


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
