"""SmolVLM, SmolVLM2 and Idefics3: square tiles through SigLIP, into a Llama decoder."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from omnizoo.plugin import (
    AnyModality,
    Checkpoint,
    DecoderNames,
    DecoderSpec,
    Family,
    Item,
    PluginInfo,
    PromptFormat,
    hookimpl,
    require_values,
)
from omnizoo_smolvlm.doctags import ROOT, document_format
from omnizoo_smolvlm.encoder import TileEncoder, TileSpec
from omnizoo_smolvlm.gguf import gguf_mapping
from omnizoo_smolvlm.images import TiledImages
from omnizoo_smolvlm.videos import Videos

# transformers leaves these out of a saved config.
_LLAMA_DEFAULTS = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


# The prompt's own markup: turns, pictures and their tiles.
_MARKUP = re.compile(r"<(\|.*\||image|fake_token_around_image|global-img|row_\d+_col_\d+|end_of_utterance)>")


class SmolFormat(PromptFormat):
    def answer_tokens(self, special: Collection[str]) -> list[str]:
        """A tokenizer that has DocTags belongs to a model that answers in them."""
        return [token for token in special if not _MARKUP.fullmatch(token)] if ROOT in special else []

    def part(self, part: str | Item) -> dict[str, Any]:
        # The published template has no branch for video, and would drop it.
        return super().part(part.placeholder if isinstance(part, Item) and part.kind == "video" else part)


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("SmolVLM", "SmolVLM2", "Idefics3", "granite-docling"))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type not in ("idefics3", "smolvlm"):
        return None
    config = checkpoint.config
    text = _LLAMA_DEFAULTS | config["text_config"]
    require_values(text, "text_config", model_type="llama")
    decoder = DecoderSpec.from_config(
        text,
        names=DecoderNames.under("model.text_model", head="lm_head"),
        tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    )
    tile = TileSpec.from_config(config, decoder.hidden_size)
    encoder = partial(TileEncoder, tile)
    takes_video = checkpoint.model_type == "smolvlm"
    modalities: list[AnyModality] = [TiledImages(tile, checkpoint.processor_config("image_processor"), encoder)]
    if takes_video:
        modalities.append(Videos(tile, checkpoint.processor_config("video_processor"), encoder))
    return Family(
        name="SmolVLM2" if takes_video else "SmolVLM",
        decoder=decoder,
        modalities=modalities,
        prompt_format=SmolFormat(checkpoint),
        stop_tokens=("<end_of_utterance>",),
        document_format=document_format(checkpoint),
        gguf=gguf_mapping(decoder),
    )
