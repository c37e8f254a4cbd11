"""How far each faster mode strays from float32, on real weights and inputs: python -m benchmarks.quality FOLDER

FOLDER has charts/labels.jsonl, whose rows name an `image` and a `question`, and documents/*.pdf. Float32 answers each
question and describes each page. Every mode is then fed those very tokens, and its distribution over the whole
vocabulary is compared with float32's at each of them. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.inputs import MODEL
from benchmarks.install_peers import LLAMA_BINDINGS
from benchmarks.process import OFFLINE_AND_QUIET, ROOT, isolation
from omnizoo import LLM, SamplingParams
from omnizoo.media import load_pages
from omnizoo.sampling.sampler import Sampler

MODES: dict[str, dict[str, Any]] = {"auto": {}, "int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}}
PEER_MODES = ("q8_0", "q4_0")
CHART_TOKENS, PAGE_TOKENS = 12, 96
BRIEFLY = "For the question below, answer with as few words as possible. Give numbers as digits, without units."
INT8_LEAST_AGREEMENT, LEAST_SHARE_OF_CHARTS = 0.98, {"int8": 54 / 60, "int4": 40 / 60}
Answer = dict[str, Any]
"""Float32's: the `prompt`'s tokens, the image's `rows`, the `tokens` written, and the `logits` of each."""


@dataclass(frozen=True)
class Question:
    image: Any
    text: str
    max_tokens: int


@dataclass(frozen=True)
class Distance:
    chart_kl: float
    page_kl: float
    kl: float
    agreement: float
    same_charts: int


def read_questions(folder: Path) -> Iterator[Question]:
    for row in map(json.loads, (folder / "charts/labels.jsonl").read_text(encoding="utf-8").splitlines()):
        yield Question(folder / "charts" / row["image"], f"{BRIEFLY}\nQuestion: {row['question']}", CHART_TOKENS)
    for document in sorted(folder.glob("documents/*.pdf")):
        for page in load_pages(document):
            yield Question(page, "Describe this page in detail.", PAGE_TOKENS)


def start(**options: Any) -> LLM:
    size = {"size": {"longest_edge": 1024}}
    return LLM(MODEL, device="cpu", mm_processor_kwargs=size, speculative_config=False, **options)


def ask(llm: LLM, question: Question, forced: list[int] | None = None) -> Answer:
    """The public logprobs would make an object of each logit, so these are taken on their way to the sampler."""
    rows: list[Tensor] = []
    start_sampling = Sampler.start

    def note(sampler: Sampler, wanted: Any, logits: Tensor, at: Any) -> Any:
        for row in logits:
            rows.append(row.clone())
            if forced:
                row[forced[len(rows) - 1]] = row.max() + 1
        return start_sampling(sampler, wanted, logits, at)

    parts = [{"type": "image", "image": question.image}, {"type": "text", "text": question.text}]
    params = SamplingParams(temperature=0, max_tokens=question.max_tokens)
    with patch.object(Sampler, "start", note):
        (output,) = llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
    return {"prompt": output.prompt_token_ids, "tokens": list(output.outputs[0].token_ids), "logits": torch.stack(rows)}


def answer_exactly(questions: list[Question]) -> list[Answer]:
    with start(dtype="float32") as llm:
        return [
            ask(llm, question) | {"rows": llm.encode({"image": question.image})["image"]["image_embeds"][0]}
            for question in questions
        ]


def follow(mode: str, questions: list[Question], exact: list[Answer]) -> list[Tensor]:
    with start(**MODES[mode]) as llm:
        return [ask(llm, each, answer["tokens"])["logits"] for each, answer in zip(questions, exact, strict=True)]


def follow_in_llama_cpp(mode: str, peers: Path, answers: Path) -> list[Tensor]:
    found = {"PYTHONPATH": f"{peers / LLAMA_BINDINGS}:{ROOT}", "LLAMA_CPP_LIB_PATH": str(peers / "llama.cpp/bin")}
    image_token = json.loads((peers / "models/hf/config.json").read_text())["image_token_id"]
    with tempfile.NamedTemporaryFile() as result:
        arguments = map(str, [peers / f"models/text-{mode}.gguf", image_token, answers, result.name])
        command = [*isolation(), peers / "converter/bin/python", "-m", "benchmarks.llama_cpp_logits", *arguments]
        subprocess.run(command, check=True, env=os.environ | OFFLINE_AND_QUIET | found)
        return torch.load(result.name, weights_only=True)


def distance(exact: list[Answer], other: list[Tensor], num_charts: int) -> Distance:
    kl, same = [], []
    for answer, logits in zip(exact, other, strict=True):
        wanted, got = answer["logits"].double().log_softmax(1), logits.double().log_softmax(1)
        kl.append((wanted.exp() * (wanted - got)).sum(1))
        same.append(wanted.argmax(1) == got.argmax(1))
    means = (float(torch.cat(part).double().mean()) for part in (kl[:num_charts], kl[num_charts:], kl, same))
    # A greedy answer is float32's if every one of its tokens is.
    return Distance(*means, sum(bool(tokens.all()) for tokens in same[:num_charts]))


def misses(found: dict[str, Distance], num_charts: int) -> Iterator[str]:
    for mode, share in LEAST_SHARE_OF_CHARTS.items():
        if mode in found and found[mode].same_charts / num_charts < share:
            yield f"{mode} gives float32's answer on fewer than {share * num_charts:.0f} charts."
    if "int8" in found and found["int8"].agreement < INT8_LEAST_AGREEMENT:
        yield f"int8 picks fewer than {INT8_LEAST_AGREEMENT:.0%} of float32's tokens."
    if {"int4", "q4_0"} <= found.keys() and found["int4"].kl >= found["q4_0"].kl:
        yield "int4 has no less KL than Q4_0."


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", type=Path, help="Where install_peers put llama.cpp, for Q8_0 and Q4_0.")
    parser.add_argument("--modes", nargs="+", choices=[*MODES, *PEER_MODES])
    parser.add_argument("--answers", type=Path, help="Keep float32's answers in this file, or read them from it.")
    arguments = parser.parse_args()
    modes = arguments.modes or [*MODES, *(PEER_MODES if arguments.peers else ())]
    if not arguments.peers and set(modes) & set(PEER_MODES):
        parser.error("llama.cpp's modes need --peers")
    questions, found = list(read_questions(arguments.folder)), {}
    num_charts = sum(question.max_tokens == CHART_TOKENS for question in questions)
    with tempfile.TemporaryDirectory() as scratch:
        answers = arguments.answers or Path(scratch, "answers.pt")
        if not answers.exists():
            torch.save(answer_exactly(questions), answers)
        exact = torch.load(answers, weights_only=True)
        num_tokens = sum(len(answer["tokens"]) for answer in exact)
        print(f"{MODEL}: {num_charts} charts, {len(questions) - num_charts} pages, {num_tokens:,} tokens\n")
        print("| Mode | Mean KL, charts | Mean KL, pages | Same top token | Same answer, charts |\n" + "|---" * 5 + "|")
        for mode in modes:
            if mode in MODES:
                logits = follow(mode, questions, exact)
            else:
                logits = follow_in_llama_cpp(mode, arguments.peers.resolve(), answers)
            row = found[mode] = distance(exact, logits, num_charts)
            cells = f"{row.chart_kl:.5f} | {row.page_kl:.5f} | {row.agreement:.1%} | {row.same_charts}"
            print(f"| {mode} | {cells} |", flush=True)
    missed = list(misses(found, num_charts))
    print("", *missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
