"""Peak memory of one answer about an image at a published size: python -m benchmarks.footprint qwen2-vl."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.published_sizes import SIZES, write_published_size
from benchmarks.worker import peak_bytes
from omnizoo import LLM, SamplingParams

GIB = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", choices=SIZES)
    pack = parser.parse_args().pack
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(write_published_size(pack, Path(folder)), load_format="dummy")
        content = [{"type": "image", "image": Image.effect_noise((640, 480), 64)}, "What is this?"]
        output = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=8, ignore_eos=True))[0]
    weights, peak = llm.memory_plan.weight_bytes / GIB, peak_bytes() / GIB
    print(
        f"{pack}: {len(output.prompt_token_ids)} prompt tokens, weights {weights:.2f} GiB, "
        f"peak {peak:.2f} GiB, {peak - weights:.2f} above the weights"
    )


if __name__ == "__main__":
    main()
