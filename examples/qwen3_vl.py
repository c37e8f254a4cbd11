"""Asks Qwen3-VL about a picture, then about the timing of a video: python examples/qwen3_vl.py [MODEL]"""

import argparse

from PIL import Image, ImageDraw

from omnizoo import LLM, SamplingParams


def lamp(colour: str) -> Image.Image:
    frame = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(frame).ellipse((144, 32, 224, 112), colour)
    return frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3-VL-2B-Instruct", metavar="MODEL")
    llm = LLM(parser.parse_args().model, max_model_len=4096)
    frames = [lamp("red")] * 4 + [lamp("green")] * 2
    for part, question in [
        ({"type": "image", "image": frames[0]}, "Where is the lamp?"),
        ({"type": "video", "video": frames, "fps": 1}, "When does the lamp turn green?"),
    ]:
        (output,) = llm.chat(
            [{"role": "user", "content": [part, question]}], SamplingParams(temperature=0, max_tokens=48)
        )
        print(question, output.outputs[0].text.strip(), *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
