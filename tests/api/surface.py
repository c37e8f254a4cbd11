"""The public API as one fact a line. Run this file to add new facts to surface.txt; it never removes one."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path
from unittest.mock import MagicMock

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = [
    "omnizoo",
    "omnizoo.inputs",
    "omnizoo.layers",
    "omnizoo.lora.request",
    "omnizoo.media",
    "omnizoo.multimodal.image",
    "omnizoo.multimodal.utils",
    "omnizoo.platforms",
    "omnizoo.plugin",
    "omnizoo.testing",
    "omnizoo.utils.argparse_utils",
]
SECOND_HOMES = ["omnizoo.engine.arg_utils", "omnizoo.utils"]
OPERATORS = {"__call__", "__truediv__", "__enter__"}
# The docs promise none of these: what the core alone asks of a block or an engine's options, and the page's routes.
CORES_OWN = re.compile(
    r"omnizoo\.plugin\.\w+(\.| takes )(acts_without_media|attended|fused|keys_and_values|run|values_per_token)\b"
    r"|omnizoo\.plugin\.Step( |\.(batch|groups|output_rows|part|rotations|shares_keys|states)\b)"
    r"|omnizoo\.plugin\.StackedExperts(\.| takes )is_cut"
    r"|omnizoo\.(Async)?EngineArgs\.speculation"
    r"|route \w+ /page/"
)


def parameters(name, function):
    """A new parameter is free only if it is optional and moves no other."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, p in enumerate(listed):
        position = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f" at {place}"
        default = f" = {p.default!r}" if isinstance(p.default, int | float | str | None) else ""
        yield f"{name} takes {p.name}{position}{default}"


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("omnizoo")]
    yield from (f"{name} is a {base.__name__}" for base in cls.__mro__ if issubclass(base, Exception))
    if inspect.isabstract(cls):
        yield f"{name} has the abstract methods {', '.join(sorted(cls.__abstractmethods__))}"
    if dataclasses.is_dataclass(cls) or any("__init__" in vars(base) for base in ours):
        yield from parameters(name, cls.__init__)
    for member in {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}:
        if not member.startswith("_") or member in OPERATORS:
            yield f"{name}.{member}"
            value = getattr(cls, member, None)
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from parameters(f"{name}.{member}", value)
                if inspect.iscoroutinefunction(value):
                    yield f"{name}.{member} is awaited"


def exported(name, value):
    yield name
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name}" for member in value)
    elif inspect.isclass(value):
        yield from members(name, value)
    elif inspect.isfunction(value):
        yield from parameters(name, value)


def python_names():
    from omnizoo.outputs import Metric, RequestMetrics
    from omnizoo.plugin import hooks
    from omnizoo.sessions.session import AsyncSession, Session
    from omnizoo.startup.memory import MemoryPlan

    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from exported(f"{module.__name__}.{name}", getattr(module, name))
    for module in map(importlib.import_module, SECOND_HOMES):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for name in vars(hooks):
        if name.startswith("omnizoo_"):
            yield from exported(f"hook {name}", getattr(hooks, name))
    for session in (Session, AsyncSession):  # made by `session()`, never by users
        facts = members(session.__name__, session)
        yield from (fact for fact in facts if fact.startswith(f"{session.__name__}."))
    for returned in (MemoryPlan, Metric, RequestMetrics):
        yield from (f"{returned.__name__}.{field.name}" for field in dataclasses.fields(returned))


def flags(parser):
    yield f"command {parser.prog}"
    for action in parser._actions:
        yield from (f"command {parser.prog} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from flags(subparser)


def routes():
    from omnizoo.serve.app import add_guards, build_routes
    from omnizoo.serve.settings import ServerSettings
    from omnizoo.startup.budgets import RequestQuotas

    app = build_routes(MagicMock(names=["model"]), ServerSettings(), MagicMock())
    add_guards(app, ServerSettings(), RequestQuotas.of(1 << 20, is_strict=True))
    for route in app.routes:
        yield from (f"route {method} {route.path}" for method in getattr(route, "methods", None) or ["ANY"])


def current():
    from omnizoo.cli.command import build_parser

    return {fact for fact in (*python_names(), *flags(build_parser()), *routes()) if not CORES_OWN.match(fact)}


def recorded():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(current() | recorded())), encoding="utf-8")
