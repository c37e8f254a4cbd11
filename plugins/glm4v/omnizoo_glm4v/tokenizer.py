"""A tiktoken vocabulary, as a `tokenizers` tokenizer that gives the same ids."""

from base64 import b64decode

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from omnizoo.plugin import CheckpointError

_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# `ByteLevel` spells a byte as its Latin-1 character or, if that is invisible, as the next free one from 256 on.
_INVISIBLE = (*range(33), *range(127, 161), 173)
_SPELLINGS = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}


def from_tiktoken(text: str) -> Tokenizer:
    """Each line of `text` has a token's bytes in base64, and its rank."""
    try:
        lines = (line.split() for line in text.splitlines() if line.strip())
        ranks = {b64decode(token).decode("latin-1").translate(_SPELLINGS): int(rank) for token, rank in lines}
    except ValueError as error:
        raise CheckpointError(f"tokenizer.model is not a tiktoken vocabulary ({error}). Download it again.") from None
    if not ranks.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise CheckpointError("tokenizer.model lacks tokens for some bytes. Download it again.")
    # tiktoken joins any two neighbours that make a token, the lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
