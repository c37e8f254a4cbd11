"""Flags made from the fields of the options' dataclasses, so that each option is defined once."""

import argparse
import dataclasses
from collections.abc import Collection
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from omnizoo import cluster
from omnizoo.batch.records import Listening
from omnizoo.cli import values
from omnizoo.cli.parser import Merge, Parser, flag_for
from omnizoo.engine_args import EngineArgs
from omnizoo.fields import fields_of, hints_of, require_mapping
from omnizoo.sampling_params import SamplingParams
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import InputError

_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "quantization": ["-q"]}
# A command shows the text of one answer and nothing else.
_NOT_SHOWN = ("n", "logprobs", "prompt_logprobs", "detokenize", "spaces_between_special_tokens", "output_kind")
NAME_LISTS = [name for name, hint in hints_of(ServerSettings).items() if hint == list[str] | None]
"""As in vLLM, these take several values after one flag, or a JSON list."""
_NAME_LIST = {"action": "extend", "type": values.read_names, "metavar": "TEXT"}
_RAY_HELP = "Run on the Ray cluster at HOST:PORT, or auto. Without an address, on a private one on this machine."


def add_engine_flags(parser: Parser) -> argparse.Action:
    """Returns MODEL's."""
    model_help = fields_of(EngineArgs)["model"].metadata["help"]
    model = parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{model_help} Also as --model MODEL.")
    group = parser.add_argument_group("engine", "Also accepts the flags that vLLM's users pass by habit.")
    add_fields(parser, group, EngineArgs)
    add = partial(parser.add_argument, group=group)
    add("--enable-thinking", action=argparse.BooleanOptionalAction, help="Think before answering, or do not.")
    add("--reasoning-effort", metavar="LEVEL", help="How hard to think: none, or a level such as low.")
    return model


def add_listening_flags(parser: Parser, *other_prompt_flags: str) -> Any:
    """Returns their group."""
    add = partial(parser.add_argument, group=(group := parser.add_argument_group("transcribing")))
    add("--language", metavar="CODE", help="The one that is spoken, such as de or German. Default: detected.")
    add("--translate", dest="task", action="store_const", const="translate", help="Write it down in English.")
    add("--initial-prompt", *other_prompt_flags, metavar="TEXT", help="Names and rare words, as they should be spelt.")
    return group


def add_sampling_flags(parser: Parser, leave_out: Collection[str] = ()) -> None:
    group = parser.add_argument_group("sampling", "The checkpoint's own defaults come before those shown here.")
    add_fields(parser, group, SamplingParams, ("seed", *_NOT_SHOWN, *leave_out))  # --seed is the engine's


def add_ray_flags(parser: Parser) -> None:
    add = partial(parser.add_argument, group=parser.add_argument_group("many machines"))
    add("--ray", nargs="?", const=cluster.LOCAL, metavar="ADDRESS", help=_RAY_HELP)
    add("--replicas", type=int, metavar="N", help="Copies of the engine, with --ray. Default: 1.")


def add_fields(parser: Parser, group: Any, options: type, leave_out: Collection[str] = ()) -> None:
    for name, field in fields_of(options).items():
        if name not in leave_out:
            parser.add_argument(
                flag_for(name),
                *_SHORT_FLAGS.get(name, ()),
                group=group,
                dest=f"{options.__name__}.{name}",
                default=argparse.SUPPRESS,
                help=_describe(field),
                **_NAME_LIST if name in NAME_LISTS else _how_to_read(hints_of(options)[name]),
            )


def read_engine_args(arguments: argparse.Namespace) -> EngineArgs:
    return EngineArgs(**read_engine_options(arguments))


def read_engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given."""
    options = read_fields(arguments, EngineArgs)
    if arguments.model is not None and options.setdefault("model", arguments.model) != arguments.model:
        raise InputError(f"Two models were named, {arguments.model!r} and {options['model']!r}. Leave one out.")
    if (arguments.enable_thinking, arguments.reasoning_effort) != (None, None):
        given = require_mapping("default_chat_template_kwargs", options.get("default_chat_template_kwargs"))
        switches = {"enable_thinking": arguments.enable_thinking, "reasoning_effort": arguments.reasoning_effort}
        options["default_chat_template_kwargs"] = {**given, **{k: v for k, v in switches.items() if v is not None}}
    return options


def read_listening(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only the fields of `Listening` that were given. Call it first: it takes Whisper's --task from the engine's."""
    if vars(arguments).get("EngineArgs.task") in get_args(hints_of(Listening)["task"]):
        arguments.task = vars(arguments).pop("EngineArgs.task")
    return {name: value for name in fields_of(Listening) if (value := vars(arguments).get(name)) is not None}


def read_sampling_changes(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only the fields that were given, to lay over the checkpoint's defaults. They are checked before it loads."""
    changes = read_fields(arguments, SamplingParams)
    dataclasses.replace(SamplingParams(max_tokens=None), **changes)
    return changes


def read_fields(arguments: argparse.Namespace, options: type) -> dict[str, Any]:
    prefix = f"{options.__name__}."
    return {name.removeprefix(prefix): value for name, value in vars(arguments).items() if name.startswith(prefix)}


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
    if Literal in arguments_by_type:
        return {"metavar": "{" + ",".join(arguments_by_type[Literal]) + "}"}
    if str in arguments_by_type:
        return {"metavar": "TEXT"}
    if dict in arguments_by_type and bool not in arguments_by_type:
        return {"action": Merge, "type": values.read_dict, "metavar": "JSON"}
    if Any in arguments_by_type or dict in arguments_by_type:
        return {"action": Merge, "type": values.read_value, "metavar": "JSON"}
    if bool in arguments_by_type:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": values.read_value, "metavar": "N" if int in arguments_by_type else "X"}
