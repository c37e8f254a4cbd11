"""A plugin that cannot load is named with the reason, and the others still work."""

import sys

import pytest

from conformance import pack
from omnizoo import LLM, InputError
from omnizoo.cli import main
from omnizoo.plugin import CheckpointError

IMPORTS = "import sys\nfrom omnizoo.plugin import PluginInfo, hookimpl\n"


def hook(signature, result="None"):
    return f"@hookimpl\ndef {signature}: return {result}\n"


def describing(fields):
    return hook("omnizoo_plugin()", f"PluginInfo({fields})")


SOUND = describing("contract=(1, 0)")
FAULTS = {
    "newer minor": (describing("contract=(1, 99)") + hook("omnizoo_future()"), ["contract 1.99", "upgrade omnizoo"]),
    "newer major": (describing("contract=(2, 0)"), ["contract 2.0", "upgrade omnizoo"]),
    "newer name": ("from omnizoo.plugin import Future", ["'Future'", "upgrade omnizoo"]),
    "older": (describing("contract=(0, 9)"), ["contract 0.9", "upgrade the plugin"]),
    "missing dependency": ("import not_installed", ["No module named 'not_installed'"]),
    "syntax": ("def (", ["SyntaxError", "faulty_plugin.py"]),
    "exit": ("sys.exit('no licence')", ["SystemExit: no licence"]),
    "misspelt hook": (SOUND + hook("omnizoo_famly(checkpoint)"), ["'omnizoo_famly'", "Did you mean 'omnizoo_family'"]),
    "misspelt first hook": (hook("omnizoo_plugins()"), ["lacks the hook omnizoo_plugin"]),
    "misspelt argument": (SOUND + hook("omnizoo_family(chekpoint)"), ["omnizoo_family", "chekpoint"]),
    "no decorator": (SOUND + "def omnizoo_family(checkpoint): pass", ["omnizoo_family lacks the decorator"]),
    "no info": (hook("omnizoo_plugin()"), ["must return a PluginInfo"]),
    "contract as text": (describing("contract='1.0'"), ["two integers"]),
    "models as text": (describing("contract=(1, 0), models='Toy'"), ["('Toy',)"]),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "faulty_plugin.py").write_text(IMPORTS + source)
        record = tmp_path / "faulty_plugin-1.2.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty-plugin\nVersion: 1.2\n")
        (record / "entry_points.txt").write_text("[omnizoo]\nfaulty = faulty_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("faulty_plugin", None)


@pytest.mark.parametrize(("source", "reasons"), FAULTS.values(), ids=FAULTS)
def test_the_fault_is_listed_and_the_others_load(install, capsys, source, reasons):
    install(source)
    assert main(["plugins"]) == 0
    _, found, rest = capsys.readouterr().out.partition("faulty (faulty-plugin 1.2)\n  skipped: ")
    assert found and [reason for reason in reasons if reason not in rest] == []
    assert "\n  SmolVLM2\n" in rest


@pytest.mark.parametrize("source", ["sys.exit(3)", SOUND + hook("omnizoo_family(checkpoint)", "sys.exit(3)")])
def test_another_plugins_model_still_loads(install, source):
    install(source)
    assert LLM(pack("qwen2-vl").model).count_tokens("Hello") > 0


def test_a_model_that_the_skipped_plugin_might_have_served_gets_the_reason(install, tmp_path):
    install(describing("contract=(2, 0)"))
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(CheckpointError, match=r"faulty was skipped: it needs contract 2\.0"):
        LLM(str(tmp_path))
    with pytest.raises(InputError, match=r"faulty was skipped: it needs contract 2\.0"):
        LLM(str(tmp_path), plugin="faulty")
