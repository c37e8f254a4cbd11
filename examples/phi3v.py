"""Ask Phi-3.5-vision about a picture at two levels of detail: python examples/phi3v.py [MODEL] --image photo.jpg"""

import argparse
from pathlib import Path

from PIL import Image

from omnizoo import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="microsoft/Phi-3.5-vision-instruct")
parser.add_argument("--image", type=Path, help="a picture file; without one, a fractal is drawn")
parser.add_argument("--prompt", default="What is shown in this image?")
args = parser.parse_args()

picture = args.image or Image.effect_mandelbrot((800, 600), (-2.2, -1.2, 1.0, 1.2), 100)
messages = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": args.prompt}]}]

llm = LLM(args.model, max_model_len=4096)
for num_crops in (1, 4):
    sampling = SamplingParams(temperature=0, max_tokens=64)
    output = llm.chat(messages, sampling, mm_processor_kwargs={"num_crops": num_crops})[0]
    print(f"num_crops={num_crops}, {len(output.prompt_token_ids)} prompt tokens: {output.outputs[0].text}")
