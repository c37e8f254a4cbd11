"""Whether a plugin's source imports only what the contract keeps stable."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path

from omnizoo.testing.subject import Subject
from omnizoo.testing.violation import Skip, Violation

_PUBLIC = ("omnizoo.plugin", "omnizoo.layers")


def check_imports(subject: Subject) -> None:
    plugins, entries = subject.config.plugins, {entry.name: entry for entry in metadata.entry_points(group="omnizoo")}
    name = subject.plugin.name
    module = inspect.getmodule(plugins.registered[name] if name in plugins.registered else entries[name].load())
    if module is None or not _has_source(module.__spec__):
        raise Skip("the plugin is not in a module with a source file")
    own = module.__name__.partition(".")[0]
    others = {entry.module.partition(".")[0] for entry in entries.values()} - {own}
    specs = [module.__spec__]
    for spec in specs:  # grows by the plugin's own modules, which leaves out its tests
        assert spec is not None and spec.origin is not None
        for line, imported in _imports(Path(spec.origin), spec.parent):
            package = imported.partition(".")[0]
            if package == own:
                specs += [found for found in _specs(imported) if found not in specs]
            elif package in others or (package == "omnizoo" and not _is_public(imported)):
                problem = f"it imports {imported}. Use only what {' and '.join(_PUBLIC)} export, and no other plugin."
                raise Violation(spec.name, f"line {line} of {spec.origin}", problem)


def _imports(file: Path, package: str | None) -> Iterator[tuple[int, str]]:
    """Full dotted names, also of imports inside functions."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Of each module along a dotted name."""
    while name:
        with suppress(ImportError, ValueError):
            if (spec := find_spec(name)) and _has_source(spec):
                yield spec
        name = name.rpartition(".")[0]


def _has_source(spec: ModuleSpec | None) -> bool:
    return spec is not None and str(spec.origin).endswith(".py")


def _is_public(name: str) -> bool:
    module, _, member = name.rpartition(".")
    return name in _PUBLIC or (module in _PUBLIC and member in ("*", *import_module(module).__all__))
