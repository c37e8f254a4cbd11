"""Importing this registers the in-tree plugins. As a pytest plugin, it skips what needs a library that is missing."""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from omnizoo.plugin import register_plugin

pytest.register_assert_rewrite("conformance", "engine.support", "gpu.support")

OPTIONAL_LIBRARIES = {"av", "decord", "librosa", "llguidance", "pillow_heif", "pypdfium2", "soundfile", "soxr"}

for project in sorted(Path(__file__).parents[2].glob("plugins/*/pyproject.toml")):
    for name, module in tomllib.loads(project.read_text())["project"]["entry-points"]["omnizoo"].items():
        register_plugin(name, import_module(module))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        cause = error
        while cause is not None:
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL_LIBRARIES:
                pytest.skip(f"{item.name} needs {cause.name}")
            cause = cause.__cause__ or cause.__context__
        raise
