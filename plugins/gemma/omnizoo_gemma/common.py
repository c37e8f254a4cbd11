"""What the two generations have in common."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from omnizoo.plugin import Checkpoint, DecoderNames, Message, PromptFormat, Request

FULL, SLIDING = "full_attention", "sliding_attention"
_BOS = "<bos>"
# Published configs leave out whatever has its default.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}


class TurnFormat(PromptFormat):
    _adds_bos = False

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = super().load_tokenizer()
        self._adds_bos = _BOS in tokenizer.encode("").tokens
        return tokenizer

    def arrange(self, request: Request) -> Request:
        """The models need exactly one `<bos>`, and only some of their tokenizers add it."""
        if request.prompt is None or request.prompt.startswith(_BOS) != self._adds_bos:
            return request
        remedy = "adds one itself. Leave yours out" if self._adds_bos else "adds none. Begin the prompt with it"
        return replace(request, warnings=(*request.warnings, f"Gemma needs one {_BOS}, and its tokenizer {remedy}."))

    def parts(self, message: Message, request: Request) -> str | list[dict[str, Any]]:
        """The published templates read just the first part of a system message, or add a space after each.

        One takes a list that holds no text for an answer.
        """
        is_plain = message.role == "system" or (len(message.parts) < 2 and not message.items)
        return self.content(message, request) if is_plain else super().parts(message, request)


def text_config(checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's, whether it has towers beside it or was saved alone."""
    config = checkpoint.config
    text = {**_DEFAULTS, **defaults, **config.get("text_config", config)}
    return text | {"tie_word_embeddings": config.get("tie_word_embeddings", text["tie_word_embeddings"])}


def decoder_names(body: str, head: str) -> DecoderNames:
    """Each branch lies between two norms."""
    return replace(
        DecoderNames.under(body, head=head),
        attention_post_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_post_norm="post_feedforward_layernorm",
    )
