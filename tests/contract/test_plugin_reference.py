"""docs/plugin-reference.md keeps up with the contract."""

import dataclasses
import re
from pathlib import Path

import pytest

from omnizoo import layers, plugin
from omnizoo.plugin import hooks

PAGE = (Path(__file__).parents[2] / "docs" / "plugin-reference.md").read_text(encoding="utf-8")
PROSE = re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL)
MENTIONED = {word for code in re.findall(r"`([^`]+)`", PROSE) for word in re.findall(r"\w+", code)}


@pytest.mark.parametrize("module", [plugin, layers], ids=lambda module: module.__name__)
def test_every_export_field_and_abstract_method_is_on_the_page(module):
    names = set(module.__all__)
    for name in module.__all__:
        export = getattr(module, name)
        if dataclasses.is_dataclass(export):
            names |= {field.name for field in dataclasses.fields(export)}
        if isinstance(export, type) and export is not plugin.Kernels:  # writing a back end has a page of its own
            names |= getattr(export, "__abstractmethods__", set())
    assert names - MENTIONED == set()


def test_every_hook_and_the_current_version_are_on_the_page():
    assert {name for name in vars(hooks) if name.startswith("omnizoo_")} - MENTIONED == set()
    assert "contract **{}.{}**".format(*hooks.CONTRACT) in PAGE
