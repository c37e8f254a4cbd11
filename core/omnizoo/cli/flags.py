"""Flags made from the fields of `EngineArgs` and `SamplingParams`, so that each option is defined once."""

import argparse
import dataclasses
from collections.abc import Collection
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from omnizoo.cli import values
from omnizoo.cli.parser import Merge
from omnizoo.engine_args import EngineArgs
from omnizoo.fields import fields_of, hints_of
from omnizoo.sampling_params import SamplingParams
from omnizoo.types import InputError

_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "quantization": ["-q"]}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    model_help = fields_of(EngineArgs)["model"].metadata["help"]
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{model_help} Also as --model MODEL.")
    _add_fields(parser, EngineArgs, "engine", "Also accepts the flags that vLLM's users pass by habit.", ())


def add_sampling_flags(parser: argparse.ArgumentParser, leave_out: Collection[str] = ()) -> None:
    description = "The checkpoint's own defaults come before those shown here."
    _add_fields(parser, SamplingParams, "sampling", description, leave_out)


def read_engine_args(arguments: argparse.Namespace) -> EngineArgs:
    return EngineArgs(**read_engine_options(arguments))


def read_engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given."""
    options = _given(arguments, EngineArgs)
    if arguments.model is not None and options.setdefault("model", arguments.model) != arguments.model:
        raise InputError(f"Two models were named, {arguments.model!r} and {options['model']!r}. Leave one out.")
    return options


def read_sampling_changes(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only the fields that were given, to lay over the checkpoint's defaults. They are checked before it loads."""
    changes = _given(arguments, SamplingParams)
    dataclasses.replace(SamplingParams(max_tokens=None), **changes)
    return changes


def _given(arguments: argparse.Namespace, options: type) -> dict[str, Any]:
    prefix = f"{options.__name__}."
    return {name.removeprefix(prefix): value for name, value in vars(arguments).items() if name.startswith(prefix)}


def _add_fields(
    parser: argparse.ArgumentParser, options: type, title: str, description: str, leave_out: Collection[str]
) -> None:
    group = parser.add_argument_group(title, description)
    for name, field in fields_of(options).items():
        if name not in leave_out:
            group.add_argument(
                f"--{name.replace('_', '-')}",
                *_SHORT_FLAGS.get(name, ()),
                dest=f"{options.__name__}.{name}",
                default=argparse.SUPPRESS,
                help=_describe(field),
                **_how_to_read(hints_of(options)[name]),
            )


def _describe(field: dataclasses.Field[Any]) -> str:
    text: str | None = field.metadata.get("help")
    if not text or field.name == "model":
        return argparse.SUPPRESS
    default = {True: "on", False: "off"}[field.default] if isinstance(field.default, bool) else field.default
    return (text if default is None else f"{text} Default: {default}.").replace("%", "%%")


def _how_to_read(hint: Any) -> dict[str, Any]:
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    arguments_by_type = {get_origin(choice) or choice: get_args(choice) for choice in choices if choice is not NoneType}
    if list in arguments_by_type:
        # Text may hold commas, so each string needs a flag of its own.
        if arguments_by_type[list] == (str,):
            return {"action": "append", "metavar": "TEXT"}
        return {"action": "extend", "type": values.read_list, "metavar": "N,N"}
    if dict in arguments_by_type:
        return {"action": Merge, "type": values.read_dict, "metavar": "JSON"}
    if Any in arguments_by_type:
        return {"action": Merge, "type": values.read_value, "metavar": "JSON"}
    if Literal in arguments_by_type:
        return {"metavar": "{" + ",".join(arguments_by_type[Literal]) + "}"}
    if str in arguments_by_type:
        return {"metavar": "TEXT"}
    if bool in arguments_by_type:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": values.read_value, "metavar": "N" if int in arguments_by_type else "X"}
