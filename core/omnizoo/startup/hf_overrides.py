"""`hf_overrides`: changes to config.json, given as vLLM takes them."""

from collections.abc import Mapping
from typing import Any

from omnizoo.fields import require_mapping


class ConfigView(dict[str, Any]):
    """A config whose keys are also attributes, as programs written for transformers' configs expect."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({key: ConfigView(v) if isinstance(v, Mapping) else v for key, v in config.items()})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no key {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def apply_overrides(config: dict[str, Any], overrides: Any) -> dict[str, Any]:
    if callable(overrides):
        view = ConfigView(config)
        return dict(require_mapping("What hf_overrides returns", overrides(view)) or view)
    changed = dict(config)
    for key, value in require_mapping("hf_overrides", overrides).items():
        # A section such as text_config is amended; any other dict, such as rope_scaling, is replaced.
        amends = str(key).endswith("_config") and isinstance(value, Mapping) and isinstance(config.get(key), dict)
        changed[key] = apply_overrides(config[key], value) if amends else value
    return changed
