"""The `quantization` option beside what the checkpoint's files say."""

from typing import cast

from omnizoo.checkpoint import Checkpoint, TensorFiles
from omnizoo.checkpoint.schemes import method_of
from omnizoo.engine_args import EngineArgs
from omnizoo.log import logger
from omnizoo.model.loading.formats import own_quantization
from omnizoo.types import InputError

# vLLM's names for its kernels, and the formats that each reads.
_FORMATS_OF = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), ("gptq",)),
    "moe_wna16": ("awq", "gptq"),
}


def stored_format(checkpoint: Checkpoint) -> str | None:
    """Found without downloading any weights. Those that are open already, as a GGUF's are, speak for themselves."""
    if opened := vars(checkpoint).get("tensors"):
        return cast(TensorFiles, opened).method
    method = method_of(checkpoint.config, checkpoint.files.name)
    return method.name if method else None


def check_quantization(args: EngineArgs, checkpoint: Checkpoint) -> None:
    name, stored, asked = checkpoint.files.name, stored_format(checkpoint), args.quantization
    if own_quantization(args):
        if stored:
            logger.info("%s keeps its %s weights, and %s rounds only the others.", name, stored, asked)
    elif asked and stored not in _FORMATS_OF.get(asked, (asked,)):
        remedy = "Leave quantization out." if stored else 'To round it as it loads, pass "int8" or "int4".'
        finding = f"quantised with {stored}" if stored else "not quantised"
        raise InputError(f'quantization="{asked}" does not fit {name}, which is {finding}. {remedy}')
    if stored != "gguf" and (method := method_of(checkpoint.config, name)):
        for warning in method.warnings:
            logger.warning("%s", warning)
