"""An argument parser that also reads flags as vLLM's command does: with underscores, and with dotted keys."""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, NoReturn

from omnizoo.cli import values

_LONG_FLAG = re.compile(r"(?P<name>--\w[\w-]*)(\.(?P<key>[^=\s]+))?(=(?P<value>.*))?", re.DOTALL)
_ESCAPE = "\0"
"""Older Pythons drop `--` even as a flag's value, so it passes behind what no command line can hold."""


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _unescaping(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return wraps(read, updated=())(lambda text: read(text.removeprefix(_ESCAPE)))


class Merge(argparse.Action):
    """For a flag that holds a dict. It takes dotted keys, and its uses add up."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, _: str | None = None
    ) -> None:
        setattr(namespace, self.dest, values.merge(getattr(namespace, self.dest, None), value))


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        self._flags: dict[str, argparse.Action] = {}
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, group: Any = None, **how: Any) -> argparse.Action:
        """A group's flags are added here too, since argparse does not tell which flags it has."""
        action: argparse.Action = group.add_argument(*names, **how) if group else super().add_argument(*names, **how)
        action.type = _unescaping(how.get("type", str))
        self._flags |= dict.fromkeys(action.option_strings, action)
        return action

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message.rstrip('.')}. See `{self.prog} --help`.\n")

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        # A parser with subcommands does not know their flags; argparse hands the words on to theirs.
        return super().parse_known_args(list(self._respell(words)) if self.get_default("run") else words, namespace)

    def _respell(self, words: list[str]) -> Iterator[str]:
        """Each long flag as `--dashed-name=value`, in which form the value may begin with a dash."""
        while words and words[0] != "--":
            word = words.pop(0)
            flag = _LONG_FLAG.fullmatch(word)
            if flag is None:
                yield word
                continue
            name, key, value = flag["name"].replace("_", "-"), flag["key"], flag["value"]
            action = self._action_of(word) or self._refuse_unknown(name)
            if value is None and action.nargs != 0 and words and not self._action_of(words[0]):
                value = words.pop(0)
            if key is not None and not isinstance(action, Merge):
                self.error(f"{name} does not hold a dict, so it has no key {key!r}")
            if key is not None and value is not None:
                try:
                    value = json.dumps(values.nest(key, value))
                except argparse.ArgumentTypeError as error:
                    self.error(f"argument {name}.{key}: {error}")
            yield name if value is None else f"{name}={_ESCAPE * (value == '--')}{value}"
        yield from words

    def _action_of(self, word: str) -> argparse.Action | None:
        flag = _LONG_FLAG.fullmatch(word)
        return self._flags.get(flag["name"].replace("_", "-") if flag else word)

    def _refuse_unknown(self, name: str) -> NoReturn:
        nearest = difflib.get_close_matches(name, self._flags, n=1, cutoff=0.75)
        self.error(f"unknown flag {name}" + (f"; the nearest is {nearest[0]}" if nearest else ""))
