"""Asks SmolVLM2 about a picture, then about a video: python examples/smolvlm.py [MODEL]"""

import argparse

from PIL import Image, ImageDraw

from omnizoo import LLM, SamplingParams


def ball_at(left: int) -> Image.Image:
    frame = Image.new("RGB", (336, 224), "white")
    ImageDraw.Draw(frame).ellipse((left, 72, left + 80, 152), "red")
    return frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct", metavar="MODEL")
    llm = LLM(parser.parse_args().model, max_model_len=4096)
    frames = [ball_at(left) for left in (10, 90, 170, 250)]
    questions = {
        "What is in this picture?": {"type": "image", "image": frames[0], "do_image_splitting": False},
        "What happens in this video?": {"type": "video", "video": frames, "fps": 1},
    }
    for question, part in questions.items():
        (output,) = llm.chat(
            [{"role": "user", "content": [part, question]}], SamplingParams(temperature=0, max_tokens=48)
        )
        print(question, output.outputs[0].text.strip(), *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
