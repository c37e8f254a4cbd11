"""For plugin authors: hold a family to the contract, and compare it with a reference."""

from omnizoo.testing.compare import compare_with_pack, compare_with_transformers
from omnizoo.testing.contract import ContractError, check_plugin
from omnizoo.testing.packs import record_pack
from omnizoo.testing.shrink import make_tiny_checkpoint
from omnizoo.testing.stand_in import write_stand_in_tokenizer

__all__ = [
    "ContractError",
    "check_plugin",
    "compare_with_pack",
    "compare_with_transformers",
    "make_tiny_checkpoint",
    "record_pack",
    "write_stand_in_tokenizer",
]
