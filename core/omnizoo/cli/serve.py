"""Serve a model through OpenAI's API, with a web page."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omnizoo.cli import cluster, flags, values
from omnizoo.engine_args import EngineArgs
from omnizoo.fields import fields_of, hints_of
from omnizoo.log import logger
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import InputError

if TYPE_CHECKING:
    from fastapi import FastAPI

_KEY_VARIABLES = ("OMNIZOO_API_KEY", "VLLM_API_KEY")
_LISTS = [name for name, hint in hints_of(ServerSettings).items() if hint == list[str] | None]
# vLLM's switches for what is always so here.
_WITHOUT_EFFECT: dict[str, dict[str, Any]] = {
    **{
        name: {"action": "store_true"}
        for name in (
            "disable_frontend_multiprocessing",
            "disable_log_requests",
            "no_enable_log_requests",
            "disable_uvicorn_access_log",
            "enable_auto_tool_choice",
            "enable_prompt_tokens_details",
        )
    },
    "tool_call_parser": {},
    "guided_decoding_backend": {},
    "chat_template_content_format": {"choices": ["auto"]},
    "response_role": {"choices": ["assistant"]},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line overrides it.")
    for name, field in fields_of(ServerSettings).items():
        how: dict[str, Any] = {"metavar": "TEXT"}
        if name in _LISTS:
            how |= {"action": "extend", "type": _read_entries}
        elif isinstance(field.default, bool):
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(field.default, int | float):
            how = {"type": values.read_value, "metavar": "N"}
        text = field.metadata["help"] + (f" Default: {field.default}." if field.default else "")
        group.add_argument(_flag(name), default=argparse.SUPPRESS, help=text, **how)
    for name, how in _WITHOUT_EFFECT.items():
        group.add_argument(_flag(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)
    cluster.add_flags(parser)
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
            expanded += [_flag(flag)] if flag in _LISTS and num_values and has_model else []
            num_values += 1
        expanded.append(word)
    if not config:
        return expanded
    given = {
        _name_of(word).removeprefix("no_") for word in words if word.startswith("--") and "." not in _name_of(word)
    }
    return [*_config_words(config, given | ({"model"} if has_model else set())), *expanded]


def run(arguments: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(arguments).items() if name in fields_of(ServerSettings)}
    if keys := [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)]:
        given.setdefault("api_key", keys[:1])
    settings, args = ServerSettings(**given), flags.read_engine_args(arguments)
    cluster.check_flags(arguments)
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError("The server needs more packages. In a clone of omnizoo: pip install '.[serve]'")
    if idle := [name for name in _WITHOUT_EFFECT if name in arguments]:
        logger.info("Accepted for vLLM's sake, and without effect here: %s", ", ".join(idle))
    from omnizoo.serve.server import serve

    serve(args, settings, None if arguments.ray is None else _app_on_ray(arguments, args, settings))
    return 0


@contextmanager
def _app_on_ray(arguments: argparse.Namespace, args: EngineArgs, settings: ServerSettings) -> "Iterator[FastAPI]":
    with cluster.connect(arguments, args) as replicas:
        from omnizoo.serve.on_ray import replicated_app

        with replicated_app(settings, **replicas.keywords) as app:
            yield app


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _name_of(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("-", "_")


def _read_entries(text: str) -> list[Any]:
    return values.read_list(text) if text.startswith('["') else [text]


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
            yield _flag(name if value else f"no_{name}")
            continue
        for entry in value if isinstance(value, list) else [value]:
            yield f"{_flag(name)}={json.dumps(entry, default=str) if isinstance(entry, dict) else entry}"
