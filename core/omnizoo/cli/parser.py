"""An argument parser that also reads flags as vLLM's command does: with underscores, and with dotted keys."""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from omnizoo.cli import values

_LONG_FLAG = re.compile(r"(?P<name>--\w[\w-]*)(\.(?P<key>[^=\s]+))?(=(?P<value>.*))?", re.DOTALL)


class Merge(argparse.Action):
    """For a flag that holds a dict. It takes dotted keys, and its uses add up."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, _: str | None = None
    ) -> None:
        setattr(namespace, self.dest, values.merge(getattr(namespace, self.dest, None), value))


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message.rstrip('.')}. See `{self.prog} --help`.\n")

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        # A parser with subcommands does not know their flags; argparse hands the words on to theirs.
        return super().parse_known_args(words if self._subparsers else list(self._respell(words)), namespace)

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings and arg_strings == ["--"]:  # older Pythons drop this even as a flag's value
            return self._get_value(action, "--")
        return super()._get_values(action, arg_strings)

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
            yield name if value is None else f"{name}={value}"
        yield from words

    def _action_of(self, word: str) -> argparse.Action | None:
        flag = _LONG_FLAG.fullmatch(word)
        return self._option_string_actions.get(flag["name"].replace("_", "-") if flag else word)

    def _refuse_unknown(self, name: str) -> NoReturn:
        nearest = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.75)
        self.error(f"unknown flag {name}" + (f"; the nearest is {nearest[0]}" if nearest else ""))
