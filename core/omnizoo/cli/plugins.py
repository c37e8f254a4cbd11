"""List the installed plugins and the models that they serve."""

import argparse

from omnizoo.cli import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    from omnizoo.plugin.discovery import Plugins

    found = Plugins().found
    if not found:
        console.note("No plugins are installed. Install one from a checkout of omnizoo: pip install ./plugins/NAME")
    for plugin in found:
        print(f"{plugin.name} ({plugin.origin})")
        for line in [f"skipped: {plugin.fault}"] if plugin.fault else plugin.models:
            print(f"  {line}")
    return 0
