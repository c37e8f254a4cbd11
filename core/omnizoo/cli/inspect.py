"""Show a model's family, options and memory plan, and what files cost in tokens. It needs no weights."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from omnizoo.cli.flags import add_engine_flags, read_engine_args
from omnizoo.cli.parser import Parser
from omnizoo.types import KINDS, CheckpointError, Kind

if TYPE_CHECKING:
    from omnizoo.prompt.limits import WorstCase
    from omnizoo.startup.config import EngineConfig


def add_arguments(parser: Parser) -> None:
    for kind in KINDS:
        parser.add_argument(
            f"--{kind}", action="append", default=[], metavar="FILE", help=f"Count this {kind}'s tokens. Repeatable."
        )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    args = read_engine_args(arguments)
    from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
    from omnizoo.model.loading.formats import own_quantization
    from omnizoo.startup.config import configure
    from omnizoo.startup.description import describe_options
    from omnizoo.startup.prompting import prompt_builder
    from omnizoo.startup.quantization import stored_format

    config = configure(args, needs_weights=False)
    if isinstance(config.checkpoint, GgufCheckpoint) and config.checkpoint.tokenizer_files.has("tokenizer.json"):
        prompt_builder(config)  # refuses another model's tokenizer, as a start would
    family, rotary, sizing = config.family, config.family.decoder.rotary, config.sizing
    report = {
        "family": family.name,
        "device": str(config.precision.device),
        "dtype": args.dtype,
        "kv_cache_dtype": str(config.precision.kv_cache).removeprefix("torch."),
        "quantization": own_quantization(args),
        "stored_format": stored_format(config.checkpoint),
        "weights_at_hand": not config.blueprint.is_dummy,
        "rotary": {"style": rotary.style, "axes": rotary.num_axes, "channels": 2 * len(rotary.inverse_frequencies)},
        "sliding_window": sizing.cache.window,
        "drafting_head": config.blueprint.architecture.drafting_head is not None,
        "whole_span": {"planned": sizing.planned_span, "most": sizing.max_span} if sizing.planned_span else None,
        "options": describe_options(config),
        "worst_case": {
            kind: _worst_case(worst, config.items.modalities[kind].is_cross_attended)
            for kind, worst in config.worst_cases.items()
        },
        "files": [_cost(config, kind, file) for kind in KINDS for file in getattr(arguments, kind)],
        **dataclasses.asdict(config.plan),
    }
    print(json.dumps(report, indent=2, default=str) if arguments.json else "\n".join(_lines(report, str(config.plan))))
    return 0


def _worst_case(worst: "WorstCase", is_cross_attended: bool) -> dict[str, Any]:
    size = max(worst.layouts, key=lambda size: worst.layouts[size].num_rows)
    return {
        "size": str(worst.sizes[size]),
        "rows": worst.num_rows,
        "cross_attended": is_cross_attended,
        "piece": worst.piece_cost,
        "open_ended": worst.is_open_ended,
    }


def _cost(config: "EngineConfig", kind: Kind, file: str) -> dict[str, Any]:
    """`rows` counts features, and `tokens` all that the file adds to a chat message; that takes the tokenizer."""
    from omnizoo.prompt.messages import read_chat
    from omnizoo.startup.prompting import prompt_builder

    # Media may switch the template to one without the default system message, which would lower the count.
    system = [{"role": "system", "content": "?"}] if "system" in config.family.prompt_format.roles else []

    def chat(*parts: Any) -> Any:
        return read_chat([*system, {"role": "user", "content": [*parts, "?"]}])

    given = chat({"type": kind, kind: file})
    if kind in config.items.modalities and config.items.modalities[kind].is_cross_attended:
        [[item]] = config.items.read(given).values()
        return {"file": file, "kind": kind, "rows": item.layout.num_rows, "tokens": 0, "warnings": item.warnings}
    try:
        builder = prompt_builder(config)
        bare = len(builder.build(chat()).token_ids)
    except CheckpointError:
        items = [item for group in config.items.read(given).values() for item in group]
        tokens, warnings = None, [warning for item in items for warning in item.warnings]
    else:
        prompt = builder.build(given)
        items = list(dict.fromkeys(span.item for span in prompt.spans))
        tokens, warnings = len(prompt.token_ids) - bare, list(prompt.warnings)
    rows = sum(item.layout.num_rows for item in items)
    if rows >= config.plan.max_model_len:
        warnings.append(f"It exceeds max_model_len={config.plan.max_model_len}.")
    return {"file": file, "kind": kind, "rows": rows, "tokens": tokens, "warnings": warnings}


def _lines(report: dict[str, Any], plan: str) -> Iterator[str]:
    formats = " and ".join(filter(None, (report["stored_format"], report["quantization"])))
    quantised = f", with {formats} weights" if formats else ""
    yield f"{report['family']} on {report['device']}, dtype {report['dtype']}{quantised}"
    yield f"KV cache in {report['kv_cache_dtype']}"
    if report["rotary"]["channels"]:
        yield "Rotary: {style}, {channels} channels of a head, position axes: {axes}".format(**report["rotary"])
    if report["sliding_window"]:
        yield f"Sliding window: {report['sliding_window']:,} tokens"
    if report["drafting_head"]:
        yield "Drafting head: loaded, and counted in the weights and the KV cache"
    if span := report["whole_span"]:
        yield "Spans that see ahead: {planned:,} tokens in one step, and memory allows {most:,}".format(**span)
    yield "\nOptions (mm_processor_kwargs)"
    for owner, options in report["options"].items():
        for name, option in options.items():
            default = "" if option["value"] == option["default"] else f" (default {option['default']})"
            yield f"  {owner}: {name}={option['value']}{default}  {option['help'] or ''}".rstrip()
    yield "\nWorst case" if report["worst_case"] else "\nText only"
    for kind, worst in report["worst_case"].items():
        unit = "rows for cross attention" if worst["cross_attended"] else "tokens"
        line = "  {}: {size}, {rows:,} {}; the encoder works on {piece:,} at once".format(kind, unit, **worst)
        yield line + ("; no length is declared" if worst["open_ended"] and not worst["cross_attended"] else "")
    yield f"\nMemory plan, within {report['total_bytes'] / 2**30:.2f} GiB"
    yield from (f"  {line}" for line in plan.splitlines())
    if report["stored_format"] and not report["weights_at_hand"]:
        yield "  The weights are not downloaded, so their size is an estimate from quantization_config."
    for cost in report["files"]:
        if cost["tokens"] is None:
            yield "\n{file}: {rows:,} tokens of features; its markers cannot be counted without a tokenizer".format(
                **cost
            )
        elif not cost["tokens"]:
            yield "\n{file}: {rows:,} rows for cross attention, and no tokens".format(**cost)
        else:
            yield "\n{file}: {tokens:,} tokens, {rows:,} of them features".format(**cost)
        yield from (f"  {warning}" for warning in cost["warnings"])
