"""Hold the plugin that serves a model to the contract. It needs no expected outputs."""

import argparse

from omnizoo.cli.flags import add_engine_flags, read_engine_options
from omnizoo.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = read_engine_options(arguments)
    from omnizoo.testing.contract import run_checks

    failed = False
    for outcome in run_checks(options.pop("model", ""), options):
        verdict = "FAILED" if outcome.failures else f"skipped: {outcome.skipped}" if outcome.skipped else "ok"
        print(f"{outcome.check:<12} {verdict}", *outcome.failures, sep="\n  ", flush=True)
        failed |= bool(outcome.failures)
    return int(failed)
