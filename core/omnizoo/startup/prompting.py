"""A checkpoint's tokenizer, template and sampling defaults. Planning memory needs none of them."""

from pathlib import Path
from typing import Any

from omnizoo.checkpoint import Files, generation
from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
from omnizoo.log import logger
from omnizoo.prompt.builder import PromptBuilder
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling_params import DefaultLimit, SamplingParams
from omnizoo.startup.config import EngineConfig
from omnizoo.types import CheckpointError, InputError

TOKENS_OF_A_PAGE = DefaultLimit(8192)


def prompt_builder(config: EngineConfig) -> PromptBuilder:
    family, template = config.family, _read_template(config.args.chat_template)
    _ = family.prompt_format.checkpoint_template  # downloaded now, so that chat works offline later
    placeholders = [modality.placeholder for modality in family.modalities if not modality.is_cross_attended]
    tokenizer = PromptTokenizer(family.prompt_format, _stop_tokens(config), placeholders)
    if isinstance(checkpoint := config.checkpoint, GgufCheckpoint):
        checkpoint.gguf.check_vocabulary(tokenizer.backend.id_to_token, checkpoint.tokenizer_files.name)
    return PromptBuilder(
        family,
        tokenizer,
        config.items,
        template,
        config.plan.max_model_len,
        reasoning_parser=config.args.reasoning_parser,
        template_defaults=config.args.default_chat_template_kwargs,
    )


def default_params(config: EngineConfig) -> SamplingParams:
    """What the model's authors would sample with."""
    if config.args.generation_config == "vllm":
        return SamplingParams()
    saved = config.checkpoint.files.json("generation_config.json")
    by_rule = rule.generation_keys if (rule := config.family.logit_rule) else ()
    if keys := [key for key in generation.not_applied(saved) if key not in by_rule]:
        logger.warning(
            "generation_config.json sets %s, which this engine does not apply, so answers may differ from "
            "transformers'. SamplingParams has min_tokens, stop, bad_words and logit_bias.",
            ", ".join(keys),
        )
    limit = {"max_tokens": TOKENS_OF_A_PAGE} if config.family.document_format else {}
    try:
        return SamplingParams(**{**limit, **generation.sampling_defaults(saved), **config.family.sampling})
    except InputError as error:
        raise CheckpointError(f'generation_config.json: {error} Mend it, or pass generation_config="vllm".') from None


def _stop_tokens(config: EngineConfig) -> list[str | int]:
    family, model = config.family, config.checkpoint.config
    saved = config.checkpoint.files.json("generation_config.json")
    sources = [saved] if "eos_token_id" in saved else [model, model.get("text_config") or {}]
    ids = [token for source in sources for token in _as_list(source.get("eos_token_id"))]
    if isinstance(config.checkpoint, GgufCheckpoint):
        ids += config.checkpoint.gguf.stop_tokens
    stops = [*family.stop_tokens, *ids, *_as_list(family.prompt_format.named_tokens.get("eos_token"))]
    return [stop for stop in stops if isinstance(stop, str) or 0 <= stop < family.decoder.vocab_size]


def _read_template(template: str | None) -> str | None:
    if template is None or "{" in template:
        return template
    path = Path(template).expanduser()
    if not path.is_file():
        raise InputError(f"chat_template {template!r} is neither a file nor a Jinja template. Check the path.")
    if not (source := Files(str(path.parent), path.parent).text(path.name)).strip():
        raise InputError(f"The chat_template file {template} is empty. Fill it, or leave the option out.")
    return source


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
