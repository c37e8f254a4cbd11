"""For plugin authors: hold a family to the contract, and compare it with a reference. Names load when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnizoo.testing.compare import compare_with_pack as compare_with_pack
    from omnizoo.testing.compare import compare_with_transformers as compare_with_transformers
    from omnizoo.testing.contract import ContractError as ContractError
    from omnizoo.testing.contract import check_plugin as check_plugin
    from omnizoo.testing.packs import record_pack as record_pack
    from omnizoo.testing.shrink import make_tiny_checkpoint as make_tiny_checkpoint

_MODULE_OF = {
    "ContractError": "contract",
    "check_plugin": "contract",
    "compare_with_pack": "compare",
    "compare_with_transformers": "compare",
    "make_tiny_checkpoint": "shrink",
    "record_pack": "packs",
}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'omnizoo.testing' has no attribute {name!r}")
    return getattr(import_module(f"omnizoo.testing.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
