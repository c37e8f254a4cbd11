"""How far each faster mode strays from float32 on real weights: python -m benchmarks.quality

Float32 answers a question about each picture. Every mode is then fed those very tokens, and its distribution over the
whole vocabulary is compared with float32's at each of them.
"""

import argparse
import random
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor

from benchmarks.inputs import MODEL
from benchmarks.pictures import KINDS
from omnizoo import LLM, SamplingParams
from omnizoo.engine.engine import Engine
from omnizoo.engine.scheduler import Chunk
from omnizoo.sampling.sampler import Sample, Sampler

MODES: dict[str, dict[str, Any]] = {"auto": {}, "int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}}
QUESTIONS = (
    "Describe this image in detail.",
    "What do you see? Mention every colour and where it is.",
    "Explain this picture thoroughly to someone who cannot see it.",
)
INT8_MOST_KL, INT8_LEAST_AGREEMENT = 0.01, 0.97


def conversations(count: int) -> list[Any]:
    def one(index: int) -> Any:
        picture: Image.Image = KINDS[index % len(KINDS)](random.Random(index))
        parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTIONS[index % len(QUESTIONS)]}]
        return [{"role": "user", "content": parts}]

    return [one(index) for index in range(count)]


def run(chats: list[Any], length: int, forced: list[list[int]] | None, **options: Any) -> list[list[Tensor]]:
    """The logits at each token of each answer. The public logprobs would make an object of each one of them."""
    logits: list[list[Tensor]] = [[] for _ in chats]
    commit, sample = Engine._commit, Sampler.sample
    latest: list[Tensor] = []

    def note(sampler: Sampler, rows: Tensor, placed: Any) -> list[Any]:
        samples = sample(sampler, rows, placed)
        latest[:] = rows
        return samples

    def force(engine: Engine, chunks: list[Chunk], samples: list[Any], hidden: Any) -> None:
        chosen = []
        for chunk, row in zip((chunk for chunk in chunks if chunk.outputs), latest, strict=True):
            index, written = int(chunk.sequence.request.request_id), chunk.sequence.completion.token_ids
            logits[index].append(row.clone())
            chosen.append(Sample(int(row.argmax()) if forced is None else forced[index][len(written)], None))
        commit(engine, chunks, list(chosen), hidden)

    with (
        LLM(MODEL, device="cpu", **options) as llm,
        patch.object(Sampler, "sample", note),
        patch.object(Engine, "_commit", force),
    ):
        params = SamplingParams(max_tokens=length)
        llm.chat(chats, params, use_tqdm=False, mm_processor_kwargs={"do_image_splitting": False})
    return logits


def divergence(exact: list[Tensor], other: list[Tensor]) -> Tensor:
    wanted, got = (torch.stack(rows).double().log_softmax(1) for rows in (exact, other))
    return (wanted.exp() * (wanted - got)).sum(1)


def likeliest_tokens(answers: list[list[Tensor]]) -> list[list[int]]:
    return [[int(row.numpy().argmax()) for row in rows] for rows in answers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=96, help="An answer may end sooner.")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    arguments = parser.parse_args()
    chats = conversations(arguments.images)
    exact = run(chats, arguments.max_tokens, None, dtype="float32")
    tokens = likeliest_tokens(exact)
    print(f"{MODEL}: {len(chats)} images, {sum(map(len, tokens)):,} tokens\n")
    print("| Mode | Mean KL | 99th percentile | Same top token |\n|---|---|---|---|", flush=True)
    missed = False
    for mode in arguments.modes:
        other = run(chats, arguments.max_tokens, tokens, **MODES[mode])
        kl = torch.cat([divergence(*pair) for pair in zip(exact, other, strict=True)])
        wanted, got = (
            [token for answer in answers for token in answer] for answers in (tokens, likeliest_tokens(other))
        )
        same = sum(a == b for a, b in zip(wanted, got, strict=True)) / len(wanted)
        print(f"| {mode} | {kl.mean():.5f} | {kl.quantile(0.99):.4f} | {same:.1%} |", flush=True)
        missed |= mode == "int8" and not (kl.mean() <= INT8_MOST_KL and same >= INT8_LEAST_AGREEMENT)
    if missed:
        print(f"\nint8 misses its target: KL at most {INT8_MOST_KL}, and {INT8_LEAST_AGREEMENT:.0%} agreement.")
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
