"""Make the files for `benchmarks.sizes`, with each peer's own tools: python -m benchmarks.size_files --peers FOLDER

They take 30 GB, and the larger OpenVINO export needs 17 GB of memory. Whatever is there already is kept.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import install_peers
from benchmarks.gguf_files import convert, write_random_weights
from benchmarks.install_peers import run_offline
from benchmarks.process import ROOT
from benchmarks.sizes import GGUF_TYPES, LLAMA_CPP, MODELS, OPENVINO, OPENVINO_TYPES, TOWER, add_choices


def make(path: Path, write: Callable[[Path], object]) -> None:
    """An interrupted conversion leaves nothing that looks finished."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(draft := Path(os.path.relpath(scratch), path.name))
            draft.rename(path)


def write_checkpoint(pack: str, folder: Path, changes: dict[str, object] | None = None) -> None:
    """The pack's small vocabulary is filled up, so that every engine can turn any row of the head into text."""
    config = json.loads((write_random_weights(pack, folder, changes) / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, size = tokenizer["model"]["vocab"], config.get("text_config", config)["vocab_size"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"w{index}": index for index in range(len(vocabulary), size)}
    for name, content in (("tokenizer.json", tokenizer), ("vocab.json", vocabulary)):
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def convert_for_llama_cpp(checkpoint: Path, folder: Path) -> None:
    convert(checkpoint, folder, folder.parent, GGUF_TYPES.values())
    if not (tower := folder / f"mmproj-{TOWER}.gguf").exists():
        converter = f"converter/bin/python {install_peers.LLAMA_CPP}/convert_hf_to_gguf.py"
        run_offline(f"{converter} {checkpoint} --mmproj --outtype {TOWER.lower()} --outfile {tower}")


def convert_for_openvino(name: str, widths: list[int]) -> None:
    def export(folder: Path) -> None:
        options = f"--model models/{name} --task image-text-to-text --weight-format fp16"
        run_offline(f"{programs}/optimum-cli export openvino {options} {folder}")

    def quantize(bits: int, folder: Path) -> None:
        run_offline(f"{programs}/python -P {ROOT}/benchmarks/openvino_weights.py {whole} {folder} {bits}")

    programs = f"{MODELS[name].exporter}/bin"
    make(whole := Path(f"models/{name}-openvino-fp16"), export)
    for bits in widths:
        make(Path(f"models/{name}-openvino-{OPENVINO_TYPES[bits]}"), partial(quantize, bits))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.size_files", description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="Where install_peers put the peers.")
    add_choices(parser)
    arguments = parser.parse_args()
    os.chdir(arguments.peers)
    for name in arguments.models:
        make(checkpoint := Path("models", name), partial(write_checkpoint, MODELS[name].pack))
        if LLAMA_CPP in arguments.engines:
            make(Path(f"models/{name}-gguf"), partial(convert_for_llama_cpp, checkpoint))
        if OPENVINO in arguments.engines:
            convert_for_openvino(name, arguments.bits)


if __name__ == "__main__":
    main()
