"""Runs llama.cpp's converter on a tiny checkpoint: convert.py LLAMA_CPP FOLDER OUTPUT_FOLDER [OPTION ...]."""

import json
import runpy
import sys
from pathlib import Path

source, folder, output, *options = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

import gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402

# It knows only the published tokenizers, and this label changes no tensor.
TextModel.get_vocab_base_pre = lambda *_: "default"
# It numbers a merger's layers as it does a tower's, and a tiny tower has too few.
gguf.get_tensor_name_map = lambda architecture, depth: gguf.TensorNameMap(architecture, max(depth, 3))
runs = {"tiny.gguf": options}
if "vision_config" in json.loads(Path(folder, "config.json").read_text()):
    runs["mmproj-tiny.gguf"] = [*options, "--mmproj"]
for name, arguments in runs.items():
    sys.argv[1:] = [folder, "--outfile", f"{output}/{name}", *arguments]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
