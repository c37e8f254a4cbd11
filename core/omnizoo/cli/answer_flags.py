"""The flags that `chat` and `batch` share: the answer's form, and an adapter."""

import argparse
import os
from dataclasses import replace
from functools import partial
from typing import Any

from omnizoo.batch.columns import read_schema
from omnizoo.cli import flags
from omnizoo.cli.parser import Parser
from omnizoo.engine_args import EngineArgs
from omnizoo.sampling_params import StructuredOutputsParams
from omnizoo.types import InputError


def add(parser: Parser) -> None:
    add_form = partial(parser.add_argument, group=parser.add_mutually_exclusive_group())
    add_form("--schema", metavar="FILE", help="A JSON schema for the answer, or its file.")
    add_form("--regex", metavar="PATTERN", help="A regular expression that the whole answer matches.")
    add_form("--choice", action="append", metavar="TEXT", help="A possible answer. Repeat for each.")
    parser.add_argument("--adapter", "--lora", metavar="PATH", help="A LoRA adapter: a folder, or a name on the hub.")


def read_sampling_changes(arguments: argparse.Namespace) -> dict[str, Any]:
    """With the form among them."""
    changes = flags.read_sampling_changes(arguments)
    if (arguments.schema, arguments.regex, arguments.choice) == (None, None, None):
        return changes
    if changes.keys() & {"structured_outputs", "response_format", "guided_decoding"}:
        raise InputError("Two flags set the answer's form. Keep --schema, --regex or --choice, or the other one.")
    schema = None if arguments.schema is None else read_schema(arguments.schema)
    form = StructuredOutputsParams(json=schema, regex=arguments.regex, choice=arguments.choice)
    return {**changes, "structured_outputs": form}


def read_engine(arguments: argparse.Namespace) -> tuple[EngineArgs, str | None]:
    """And the adapter, whose folder has its full path."""
    args, name = flags.read_engine_args(arguments), arguments.adapter
    if name is None:
        return args, None
    if not name:
        raise InputError("--adapter is empty. Name a folder or an adapter on the hub, or leave the flag out.")
    path = os.path.expanduser(name)
    return replace(args, enable_lora=True), os.path.abspath(path) if os.path.exists(path) else name
