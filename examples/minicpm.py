"""Asks MiniCPM-o or MiniCPM-V about a picture, and perhaps a sound: python examples/minicpm.py [MODEL]"""

import argparse

from PIL import Image, ImageDraw

from omnizoo import LLM, SamplingParams


def red_ball() -> Image.Image:
    picture = Image.new("RGB", (896, 448), "white")
    ImageDraw.Draw(picture).ellipse((120, 124, 320, 324), "red")
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openbmb/MiniCPM-o-2_6", metavar="MODEL")
    parser.add_argument("--image", help="a file, in place of the drawn picture")
    parser.add_argument("--audio", help="a file, for MiniCPM-o only")
    parser.add_argument("--prompt", default="Describe this in detail.")
    arguments = parser.parse_args()
    content = [{"type": "image", "image": arguments.image or red_ball()}, arguments.prompt]
    if arguments.audio:
        content.insert(1, {"type": "audio", "audio": arguments.audio})
    llm = LLM(arguments.model, max_model_len=4096, mm_processor_kwargs={"max_slice_nums": 4})
    (output,) = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=96))
    print(output.outputs[0].text.strip(), *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
