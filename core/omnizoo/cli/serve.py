"""Serve a model through OpenAI's API, with a web page."""

import argparse
import json
import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omnizoo import cluster
from omnizoo.cli import flags
from omnizoo.cli.parser import Parser, flag_for
from omnizoo.log import logger
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import InputError

_KEY_VARIABLES = ("OMNIZOO_API_KEY", "VLLM_API_KEY")
# vLLM's switches for what is always so here.
_IDLE_SWITCHES = (
    "disable_frontend_multiprocessing",
    "enable_auto_tool_choice",
    "enable_prompt_tokens_details",
    "enable_reasoning",
)
_WITHOUT_EFFECT: dict[str, dict[str, Any]] = {
    **{name: {"action": "store_true"} for name in _IDLE_SWITCHES},
    "tool_call_parser": {},
    "guided_decoding_backend": {},
    "chat_template_content_format": {"choices": ["auto"]},
    "response_role": {"choices": ["assistant"]},
}


def add_arguments(parser: Parser) -> None:
    group = parser.add_argument_group("server")
    add = partial(parser.add_argument, group=group)
    add("--config", metavar="FILE", help="A YAML file of flags. The command line overrides it.")
    flags.add_fields(parser, group, ServerSettings)
    for name, how in _WITHOUT_EFFECT.items():
        add(flag_for(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)
    flags.add_ray_flags(parser)
    flags.add_engine_flags(parser)


def expand(words: list[str]) -> list[str]:
    """vLLM's two shorthands, written out: several values after one flag, and `--config FILE`."""
    # Until the model is named, a bare word may be the model, and so cannot be a flag's second value.
    has_model = not "".join(words[:1]).startswith("-") or any(_name_of(word) == "model" for word in words)
    expanded: list[str] = []
    flag, num_values, config = "", 0, None
    for word in words:
        if word.startswith("-"):
            flag, num_values = _name_of(word), int("=" in word)
            config = word.partition("=")[2] if flag == "config" else config
        else:
            config = word if flag == "config" and not num_values else config
            expanded += [flag_for(flag)] if flag in flags.NAME_LISTS and num_values and has_model else []
            num_values += 1
        expanded.append(word)
    if not config:
        return expanded
    given = {
        _name_of(word).removeprefix("no_") for word in words if word.startswith("--") and "." not in _name_of(word)
    }
    return [*_config_words(config, given | ({"model"} if has_model else set())), *expanded]


def run(arguments: argparse.Namespace) -> int:
    given = flags.read_fields(arguments, ServerSettings)
    if keys := [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)]:
        given.setdefault("api_key", keys[:1])
    settings, args = ServerSettings(**given), flags.read_engine_args(arguments)
    cluster.check_flags(arguments.ray, arguments.replicas)
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client", "python_multipart"))):
        raise InputError("The server needs more packages. In a clone of omnizoo: pip install '.[serve]'")
    if idle := [name for name in _WITHOUT_EFFECT if name in arguments]:
        logger.info("Accepted for vLLM's sake, and without effect here: %s", ", ".join(idle))
    from omnizoo.serve.server import serve

    serve(args, settings, arguments.ray, arguments.replicas)
    return 0


def _name_of(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("-", "_")


def _config_words(path: str, overridden: set[str]) -> Iterator[str]:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        config = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"--config {path} cannot be read: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"--config {path} must map flags to values, as in `port: 8001`.")
    for key, value in config.items():
        if (name := _name_of(str(key))) in overridden or value is None or (value is False and name in _WITHOUT_EFFECT):
            continue
        if isinstance(value, bool):
            yield flag_for(name if value else f"no_{name}")
            continue
        for entry in value if isinstance(value, list) else [value]:
            yield f"{flag_for(name)}={json.dumps(entry, default=str) if isinstance(entry, dict) else entry}"
