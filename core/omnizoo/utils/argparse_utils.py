"""The parser with which vLLM's scripts read their own flags."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """In a flag's name, dashes and underscores are the same."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        declared = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        for index, word in enumerate(words[: words.index("--") if "--" in words else None]):
            name, equals, value = word.partition("=")
            if name.startswith("--") and name not in self._option_string_actions:
                words[index] = declared.get(name.replace("_", "-"), name) + equals + value
        return super().parse_known_args(words, namespace)
