from omnizoo.outputs import LoRARequest

__all__ = ["LoRARequest"]
