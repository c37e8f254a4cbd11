"""Writes docs/options.md from the options' one definition. Run it after changing an option."""

from dataclasses import fields
from pathlib import Path

from omnizoo import EngineArgs, SamplingParams

PAGE = Path(__file__).with_name("options.md")


def table(cls: type) -> str:
    described = [field for field in fields(cls) if field.metadata.get("help") and field.name != "model"]
    rows = [f"| `{f.name}` | `{getattr(f.default, 'name', f.default)}` | {f.metadata['help']} |" for f in described]
    return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows])


def page() -> str:
    idle = ", ".join(f"`{field.name}`" for field in fields(EngineArgs) if "without_effect" in field.metadata)
    fixed = ", ".join(f"`{f.name}={f.default!r}`" for f in fields(EngineArgs) if "only" in f.metadata)
    return f"""<!-- Written by generate_options.py. -->
# Options

Each is a keyword in Python and a flag of [the command](cli.md). An unknown one is an error that suggests the nearest.

## Engine

{table(EngineArgs)}

These arguments of vLLM's are accepted, and the log says that they have no effect: {idle}.

These are accepted only where they ask for nothing more than their defaults: {fixed}.

## Sampling

{table(SamplingParams)}
"""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
