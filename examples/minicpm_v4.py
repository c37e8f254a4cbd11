"""Has MiniCPM-V 4.6 read small print in both downsample modes: python examples/minicpm_v4.py [MODEL]"""

import argparse

from PIL import Image, ImageDraw

from omnizoo import LLM, SamplingParams


def label() -> Image.Image:
    picture = Image.new("RGB", (448, 448), "white")
    ImageDraw.Draw(picture).text((40, 200), "Lot 4471-B, best before 09/2031", "black", font_size=12)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openbmb/MiniCPM-V-4.6", metavar="MODEL")
    parser.add_argument("--image", help="a file, in place of the drawn picture")
    arguments = parser.parse_args()
    llm = LLM(arguments.model, max_model_len=4096)
    chat = [{"role": "user", "content": [{"type": "image", "image": arguments.image or label()}, "What does it say?"]}]
    params = SamplingParams(temperature=0, max_tokens=64)
    for mode in ("16x", "4x"):
        (output,) = llm.chat(chat, params, mm_processor_kwargs={"downsample_mode": mode})
        print(f"{mode}, {output.items[0].tokens} tokens:", output.outputs[0].text.strip(), *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
