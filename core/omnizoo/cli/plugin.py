"""Start a plugin of your own, or check one against the contract."""

import argparse

from omnizoo.cli import plugin_check, plugin_new

_ACTIONS = {"new": plugin_new, "check": plugin_check}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="action", required=True)
    for name, module in _ACTIONS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))


def run(arguments: argparse.Namespace) -> int:
    return int(_ACTIONS[arguments.action].run(arguments))
