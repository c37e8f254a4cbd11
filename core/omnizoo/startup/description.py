"""A family's processor options as plain data, for whatever shows them to people."""

import types
from typing import Any, Literal, Union, get_args, get_origin

from omnizoo.fields import fields_of, hints_of
from omnizoo.startup.config import EngineConfig

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def describe_options(config: EngineConfig) -> dict[str, dict[str, dict[str, Any]]]:
    """By owner ("prompt", or a kind of media) and name. `value` is the engine's, and `default` the checkpoint's."""
    family = config.family
    declared: dict[str, Any] = {
        "prompt": family.prompt_format.options,
        **{m.kind: m.options for m in family.modalities},
    }
    described = {}
    for owner, defaults in declared.items():
        chosen, hints = config.items.options(defaults, []), hints_of(type(defaults))
        described[owner] = {
            name: {
                "default": getattr(defaults, name),
                "value": getattr(chosen, name),
                "help": field.metadata.get("help"),
                **_describe_type(hints[name]),
                **{
                    key: bound
                    for key in ("minimum", "above", "maximum")
                    if (bound := field.metadata.get(key)) is not None
                },
            }
            for name, field in fields_of(defaults).items()
        }
    return described


def _describe_type(hint: Any) -> dict[str, Any]:
    """What is neither a scalar nor a choice has the type `json`."""
    if get_origin(hint) in (Union, types.UnionType):
        members = [member for member in get_args(hint) if member is not types.NoneType]
        return _describe_type(members[0]) if len(members) == 1 else {"type": "json"}
    if get_origin(hint) is Literal:
        return {"type": "choice", "choices": list(get_args(hint))}
    return {"type": _JSON_TYPES.get(hint, "json")}
