"""The engine's options, applied to a model that is a GGUF."""

from functools import partial

from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
from omnizoo.checkpoint.gguf.finding import find_gguf
from omnizoo.engine_args import EngineArgs
from omnizoo.startup.hf_overrides import apply_overrides
from omnizoo.types import InputError


def open_gguf(args: EngineArgs, needs_weights: bool) -> Checkpoint | None:
    """None if the model is not one."""
    opened = partial(open_files, cache_dir=args.download_dir, token=args.hf_token)
    is_certain = "gguf" in (args.load_format, args.quantization)
    found = find_gguf(args.model, partial(opened, anchor=None, revision=args.revision), is_certain=is_certain)
    if found is None:
        if name := next((name for name in ("hf_config_path", "mmproj") if getattr(args, name)), None):
            raise InputError(f"{name} is for a GGUF, and {args.model} is not one. Leave it out.")
        return None
    if args.load_format in ("safetensors", "pt"):
        raise InputError(f"{args.model} is a GGUF, but load_format is {args.load_format!r}. Leave that out.")
    if args.tokenizer_revision and args.tokenizer in (None, args.model):
        raise InputError("With a GGUF, tokenizer_revision needs tokenizer= too.")

    from omnizoo.checkpoint.gguf.source import Gguf

    tokenizer = None
    if args.tokenizer not in (None, args.model):
        tokenizer = opened(args.tokenizer, "tokenizer_config.json", revision=args.tokenizer_revision)
    given = opened(args.hf_config_path, "config.json") if args.hf_config_path else None
    may_download = needs_weights and args.load_format != "dummy"
    gguf = Gguf(found, args.mmproj, text_only=args.language_model_only, may_download=may_download)
    if given:
        files, origin = given, f"{given.name}, given as hf_config_path="
    else:
        files, origin = gguf.settings(partial(opened, anchor="config.json"), tokenizer)
    return GgufCheckpoint(gguf, files, origin, apply_overrides(files.json("config.json"), args.hf_overrides), tokenizer)
