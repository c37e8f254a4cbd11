"""A model that wants to write a given text, as a trained one would. Whatever is ruled out it still cannot write."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

from tokenizers import Tokenizer

from conformance import pack
from omnizoo.sampling.sampler import Sampler

HELLO = [{"role": "user", "content": "Hello"}]


@cache
def thinker():
    """Its template thinks only when it is asked to."""
    return pack("qwen3.5").llm(max_model_len=4096, max_num_batched_tokens=512, max_num_seqs=4)


@cache
def _spellings(name):
    vocabulary = Tokenizer.from_file(str(pack(name).folder / "files/tokenizer.json")).get_vocab()
    if "<0x0A>" in vocabulary:  # SentencePiece
        raw = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
        return {number: raw.get(text, text.replace("\u2581", " ").encode()) for text, number in vocabulary.items()}
    invisible = [*range(33), *range(127, 161), 173]  # byte-level tokenizers spell these from 256 on
    byte_of = {chr(byte): byte for byte in range(256)} | {chr(256 + i): byte for i, byte in enumerate(invisible)}
    return {number: bytes(map(byte_of.get, text)) for text, number in vocabulary.items()}


@contextmanager
def wanting(*pieces, vocabulary="qwen3.5", end="<|im_end|>"):
    """No token spans two pieces. The longest that fits is preferred, and at last the stop token `end`."""
    spellings, sample = _spellings(vocabulary), Sampler.start

    def rest_after(token_ids):
        rest = [piece.encode() for piece in (*pieces, end)]
        for token in token_ids:
            rest[0] = rest[0].removeprefix(spellings.get(token, b""))
            rest = rest[not rest[0] :] or [end.encode()]
        return rest[0]

    def leaning(self, rows, logits, at):
        for row, own in zip(rows, (logits[place] for place in at), strict=True):
            rest = rest_after(row.completion.token_ids) if row.completion else b""
            for token, spelling in spellings.items():
                if rest.startswith(spelling):
                    own[token] += 200 * len(spelling)
        return sample(self, rows, logits, at)

    with mock.patch.object(Sampler, "start", leaning):
        yield
