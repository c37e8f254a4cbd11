"""Write the folder omnizoo-NAME: a small, working plugin to start from."""

import argparse
import re
import shutil
from importlib import metadata
from pathlib import Path
from string import Template

from omnizoo.cli import console
from omnizoo.types import InputError

_TEMPLATES = Path(__file__).with_name("templates")
_LONGEST_NAME = 40  # keeps the generated lines within their limit

# Templates have plain names, since wheels leave out dot files and tools would take a template for source.
_FILES = {
    "README.md": "README.md.template",
    ".gitignore": "gitignore.template",
    "pyproject.toml": "pyproject.toml.template",
    "omnizoo_${slug}/__init__.py": "package/init.py.template",
    "omnizoo_${slug}/images.py": "package/images.py.template",
    "tests/test_${slug}.py": "tests/test.py.template",
    "tests/tiny_checkpoint.py": "tests/tiny_checkpoint.py.template",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the plugin's name, such as my-model")


def run(arguments: argparse.Namespace) -> int:
    name = _checked(arguments.name)
    folder = Path(f"omnizoo-{name}")
    slug = name.lower().replace("-", "_")
    _write(folder, {"name": name, "slug": slug})
    print(f"Wrote {folder}. Next:\n  pip install -e './{folder}[test]'\n  omnizoo plugins\n  pytest {folder}")
    if any(entry.module == f"omnizoo_{slug}" for entry in metadata.entry_points(group="omnizoo")):
        console.note(f"A plugin {folder} is installed already, and installing this one would replace it.")
    return 0


def _checked(name: str) -> str:
    if len(name) > _LONGEST_NAME or not re.fullmatch(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*", name):
        raise InputError(
            f"{name!r} cannot name a plugin. Use up to {_LONGEST_NAME} ASCII letters and digits, "
            "with single hyphens or underscores between them, as in my-model."
        )
    if prefixed := re.fullmatch(r"omnizoo[-_](.+)", name, re.IGNORECASE):
        raise InputError(f"The prefix omnizoo- is added for you. Run: omnizoo plugin new {prefixed[1]}")
    return name


def _write(folder: Path, names: dict[str, str]) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        raise InputError(f"{folder} exists already, and was left as it is. Move it, or choose another name.") from None
    try:
        for target, source in _FILES.items():
            path = folder / Template(target).substitute(names)
            path.parent.mkdir(exist_ok=True)
            text = (_TEMPLATES / source).read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(names), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder)  # half a plugin would block the next attempt
        raise
