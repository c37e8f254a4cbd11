"""A model's files, from a folder or the hub. No code that comes with them is ever run."""

from omnizoo.checkpoint.checkpoint import Checkpoint
from omnizoo.checkpoint.files import Files, open_files
from omnizoo.checkpoint.tensors import Shape, TensorFiles

__all__ = ["Checkpoint", "Files", "Shape", "TensorFiles", "open_files"]
