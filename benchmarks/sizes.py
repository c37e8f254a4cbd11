"""One 1024x768 image and 128 new tokens at the sizes that people run: python -m benchmarks.sizes --peers FOLDER

`benchmarks.size_files` makes the files. The report goes to stdout, and progress to stderr.
"""

import argparse
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.__main__ import Run, exit_with
from benchmarks.calls import Call
from benchmarks.entrants import Entrant
from benchmarks.inputs import Inputs
from benchmarks.process import BenchmarkError, EngineProcess
from benchmarks.report import advantage, markdown, number
from benchmarks.results import Results
from benchmarks.workloads import Figures, Measure
from omnizoo.cli.bench import count_cpus, cpu_features


@dataclass(frozen=True)
class Model:
    pack: str
    """Whose published sizes get random weights."""
    token_side: int
    """In pixels, of the square that becomes one token."""
    exporter: str
    """The peers' environment with a transformers that OpenVINO's exporter accepts for it."""


MODELS = {"qwen2-vl-2b": Model("qwen2-vl", 28, "openvino"), "qwen3.5-0.8b": Model("qwen3.5", 32, "openvino-genai")}
OURS, LLAMA_CPP, OPENVINO = ENGINES = ("omnizoo", "llama.cpp", "openvino-genai")
FIRST_TOKEN, DECODE = MEASURES = (Measure("First token", "s"), Measure("Decode", "tokens/s"))
# llama.cpp's quickest unquantised types on this CPU.
_TEXT, TOWER = ("BF16", "BF16") if "avx512_bf16" in cpu_features() else ("F16", "F32")
GGUF_TYPES = {16: _TEXT, 8: "Q8_0", 4: "Q4_0"}
OPENVINO_TYPES = {16: "fp16", 8: "int8", 4: "int4"}
_PROMPT = "<|im_start|>user\n{}Describe this image<|im_end|>\n<|im_start|>assistant\n"
_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


@dataclass(frozen=True)
class Work:
    width: int
    height: int
    num_new_tokens: int

    def call(self, checkpoint: Path, inputs: Inputs, placeholder: str) -> Call:
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        side = MODELS[checkpoint.name].token_side
        num_image_tokens = round(self.width / side) * round(self.height / side)
        return Call(
            prompts=[_PROMPT.format(placeholder)],
            images=[inputs.image(self.width, self.height)],
            num_prompt_tokens=len(tokenizer.encode(_PROMPT.format(_PLACEHOLDER))) - 1 + num_image_tokens,
            num_new_tokens=self.num_new_tokens,
        )


FULL, SMALL = Work(1024, 768, 128), Work(256, 256, 4)


def title(model: str, bits: int, engine: str) -> str:
    return f"{engine} on {model} in {bits} bits"


def entrant(peers: Path, model: str, bits: int, engine: str) -> Entrant:
    stem, common = f"{peers}/models/{model}", {"name": title(model, bits, engine), "is_quantised": bits < 16}
    if engine == OURS:
        quantization = f"int{bits}" if bits < 16 else None
        return Entrant(module="omnizoo", settings={"model": Path(stem), "quantization": quantization}, **common)
    if engine == LLAMA_CPP:
        settings = {
            "server": peers / "llama.cpp/bin/llama-server",
            "model": Path(f"{stem}-gguf/model-{GGUF_TYPES[bits]}.gguf"),
            "tower": Path(f"{stem}-gguf/mmproj-{TOWER}.gguf"),
            "precision": f"{GGUF_TYPES[bits]} text, {TOWER} tower",
        }
        settings |= {"threads": count_cpus(), "slots": 1}
        # The system may drop mapped weights during the others' turns, and reading them again would count.
        return Entrant(module="llama_cpp", settings=settings, environment={"LLAMA_ARG_LOAD_MODE": "none"}, **common)
    weights = OPENVINO_TYPES[bits]
    settings = {"model": Path(f"{stem}-openvino-{weights}"), "precision": f"{weights} weights"}
    return Entrant(module="openvino_genai", settings=settings, python=peers / "openvino-genai/bin/python", **common)


class SizesRun(Run):
    def measure_contest(self, checkpoint: Path, entrants: list[Entrant], repeats: int) -> None:
        def answer(process: EngineProcess, work: Work, seed: str) -> Figures:
            # llama.cpp puts the markup round an image by itself.
            placeholder = "<image>" if process.entrant.module == "llama_cpp" else _PLACEHOLDER
            timed = process.run(work.call(checkpoint, Inputs(seed, self._folder), placeholder))
            return {
                FIRST_TOKEN: timed.first_token_time - timed.start_time,
                DECODE: (work.num_new_tokens - 1) / (timed.end_time - timed.first_token_time),
            }

        with self._started(entrants, lambda process: answer(process, SMALL, "warm")):
            for repeat in range(1, repeats + 1):
                for process in self._turns(repeat):
                    with self._dropped_on_failure(process):
                        answer(process, SMALL, f"wake {repeat}")  # the system may have paged an idle engine out
                        self._record(process.entrant.name, answer(process, FULL, f"sizes {repeat}"))


def write(results: Results) -> str:
    rows = [["Model", "Bits", "Figure", *ENGINES, "Times the best peer"]]
    for model, bits, measure in itertools.product(MODELS, GGUF_TYPES, MEASURES):
        names = [title(model, bits, engine) for engine in ENGINES]
        figures = [results.figure(name, measure) for name in names]
        if any(figures):
            rival = results.figure(results.best(names[1:], measure), measure)
            ratio = f"{advantage(measure, figures[0], rival):.2f}" if figures[0] and rival else "-"
            cells = (number(figure) if figure else "-" for figure in figures)
            rows.append([model, str(bits), f"{measure.label}, {measure.unit}", *cells, ratio])
    notes = [f"- Machine: {results.machine}"]
    for name, record in results.records.items():
        count = len(record.samples.get(DECODE.label, []))
        spread = max((max(values) / min(values) - 1 for values in record.samples.values()), default=0)
        repeats = count and f"x{count}, differing by up to {spread:.0%}"
        facts = [record.version, record.precision, record.settings, repeats]
        notes.append(f"- {name}: {'; '.join(filter(None, [*facts, record.failure and f'FAILED: {record.failure}']))}")
    return "\n".join([markdown(rows), "", *notes])


def add_choices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bits", nargs="+", type=int, choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)


def measure(arguments: argparse.Namespace) -> Results:
    peers = arguments.peers.absolute()
    contests = [
        (peers / "models" / model, [entrant(peers, model, bits, engine) for engine in arguments.engines])
        for model, bits in itertools.product(arguments.models, arguments.bits)
    ]
    if missing := [path for _, entrants in contests for each in entrants for path in each.missing]:
        raise BenchmarkError(f"There is no {missing[0]}. Run benchmarks.install_peers, then benchmarks.size_files.")
    with tempfile.TemporaryDirectory() as scratch:
        run = SizesRun(Path(scratch), arguments.save)
        for checkpoint, entrants in contests:
            run.measure_contest(checkpoint, entrants, arguments.repeats)
    return run.results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--peers", type=Path, help="Where install_peers put the peers.")
    source.add_argument("--load", nargs="+", type=Path, metavar="JSON", help="Merge saved runs, and report them.")
    add_choices(parser)
    parser.add_argument("--repeats", type=int, default=3, help="With 0, the engines only start and warm up.")
    parser.add_argument("--save", type=Path, metavar="JSON", help="Write the results here, after every figure.")
    arguments = parser.parse_args()
    results = Results.load_merged(arguments.load) if arguments.load else measure(arguments)
    if arguments.save:
        results.save(arguments.save)
    print(write(results))
    return int(any(record.failure for record in results.records.values()))


if __name__ == "__main__":
    exit_with(main)
