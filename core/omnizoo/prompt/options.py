"""`mm_processor_kwargs`: layers of values, each on top of the one before, as one item's `Options`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from omnizoo.fields import refuse_unknown
from omnizoo.plugin import Family, Options
from omnizoo.types import InputError

Layers = Sequence[Mapping[str, Any]]


def check_layers(family: Family, layers: Layers) -> None:
    """Refuse an unknown key or a bad value, even where the request has no item that it would reach."""
    declared = [family.prompt_format.options, *(modality.options for modality in family.modalities)]
    for layer in layers:
        refuse_unknown("processor option", layer, {key for options in declared for key in options.keys()})  # noqa: SIM118
    for options in declared:
        merged(options, layers)


def merged(defaults: Options, layers: Layers, index: int = 0, count: int | None = None) -> Options:
    """The options of the `index`-th of `count` items."""
    return defaults.updated(*(_for_item(layer, defaults, index, count) for layer in layers))


def _for_item(layer: Mapping[str, Any], options: Options, index: int, count: int | None) -> dict[str, Any]:
    own = dict(layer)
    for field in fields(options):
        name, values = field.name, layer.get(field.name)
        if field.metadata.get("per_item") and isinstance(values, list | tuple):
            if index >= len(values) or count not in (None, len(values)):
                raise InputError(
                    f"{name} lists {len(values)} value(s) for {count or index + 1} item(s). Give one each."
                )
            own[name] = values[index]
    return own
