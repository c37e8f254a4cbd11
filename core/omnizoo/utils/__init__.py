"""Where older releases of vLLM keep `FlexibleArgumentParser`."""

from omnizoo.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
