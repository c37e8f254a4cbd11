"""Chooses the subcommand, and turns however it ends into a message and an exit status."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import metadata
from types import ModuleType
from typing import Any

from omnizoo.cli import batch, bench, chat, console, inspect, plugin_check, plugin_new, plugins, serve, transcribe
from omnizoo.cli.parser import Parser

_PLUGIN_HELP = "Start a plugin of your own, or check one against the contract."
# The last two are what shells report for SIGINT and SIGPIPE.
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141


def build_parser() -> Parser:
    parser = Parser(prog="omnizoo", description="Run language models that see and hear.")
    parser.add_argument("--version", action="version", version=f"omnizoo {metadata.version('omnizoo')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_commands(commands, chat=chat, transcribe=transcribe, serve=serve, batch=batch)
    _add_commands(commands, bench=bench, inspect=inspect, plugins=plugins)
    plugin = commands.add_parser("plugin", help=_PLUGIN_HELP, description=_PLUGIN_HELP)
    _add_commands(
        plugin.add_subparsers(title="commands", metavar="COMMAND", required=True), new=plugin_new, check=plugin_check
    )
    return parser


def _add_commands(commands: Any, **modules: ModuleType) -> None:
    for name, module in modules.items():
        subparser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and collecting PyTorch's objects would only delay its end
        atexit.register(gc.freeze)
    try:
        try:
            command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
            arguments = build_parser().parse_args([command, *(serve.expand(words) if command == "serve" else words)])
            return int(arguments.run(arguments))
        finally:
            sys.stdout.flush()
    except console.EXPLAINED_ERRORS as error:
        console.report_error(error)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        console.abandon_stdout()
        return _PIPE_CLOSED
    except OSError as error:  # a full disk, say
        console.report_error(error)
        console.abandon_stdout()
        return _FAILED
