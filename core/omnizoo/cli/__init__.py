"""The `omnizoo` command. A subcommand is a module with `add_arguments` and `run`, and imports torch only in `run`."""

from omnizoo.cli.command import main

__all__ = ["main"]
