"""Make the files for `gguf_rate` with llama.cpp's own tools: python -m benchmarks.gguf_files PEERS

They take 7 GB in the peers' folder, and 15 GB more on the way.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from benchmarks.gguf_rate import MODELS, TYPES
from benchmarks.install_peers import LLAMA_CPP, run_offline
from benchmarks.process import ROOT
from benchmarks.published_sizes import write_published_size
from omnizoo.engine_args import EngineArgs
from omnizoo.startup.config import configure

_TENSORS_IN_A_SHARD = 100


def write_random_weights(pack: str, folder: Path, changes: dict[str, Any] | None = None) -> Path:
    write_published_size(pack, folder, changes)
    blueprint = configure(EngineArgs(model=str(folder), load_format="dummy", max_model_len=1024)).blueprint
    names, shards = list(blueprint.shapes), {}
    for start in range(0, len(names), _TENSORS_IN_A_SHARD):
        file, own = f"model-{start}.safetensors", names[start : start + _TENSORS_IN_A_SHARD]
        save_file({name: blueprint.tensors.read(name, blueprint.shapes[name]) for name in own}, folder / file)
        shards |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def convert(original: Path, folder: Path, scratch: Path, kinds: Iterable[str] = TYPES) -> None:
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*", ".*"), dirs_exist_ok=True)
    # The tests' wrapper lets the converter take a tokenizer that it does not know.
    converter = f"converter/bin/python {ROOT}/tests/checkpoint/convert.py {LLAMA_CPP}"
    run_offline(f"{converter} {original} {scratch} --outtype bf16")
    shutil.move(scratch / "mmproj-tiny.gguf", folder / "mmproj-BF16.gguf")
    for kind in kinds:
        run_offline(f"llama.cpp/bin/llama-quantize {scratch}/tiny.gguf {folder}/model-{kind}.gguf {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_files", description=__doc__)
    parser.add_argument("peers", type=Path, help="Where install_peers put llama.cpp.")
    os.chdir(parser.parse_args().peers)
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory(dir="models") as made:
            scratch = Path(os.path.relpath(made))
            original = write_random_weights(model.pack, scratch / "original") if model.pack else Path("models/hf")
            convert(original, Path("models", name), scratch)


if __name__ == "__main__":
    main()
