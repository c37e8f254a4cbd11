"""Asks Gemma about a picture, twice, and about a sound if it hears: python examples/gemma.py [MODEL] [--sound]"""

import argparse

import numpy as np
from PIL import Image, ImageDraw

from omnizoo import LLM


def traffic_light() -> Image.Image:
    picture = Image.new("RGB", (256, 640), "black")
    for top, colour in ((32, "red"), (240, "gray"), (448, "gray")):
        ImageDraw.Draw(picture).ellipse((48, top, 208, top + 160), colour)
    return picture


def beeps() -> tuple[np.ndarray, int]:
    seconds = np.arange(3 * 16000) / 16000
    return 0.3 * np.sin(2 * np.pi * 880 * seconds) * (seconds % 1 < 0.3), 16000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google/gemma-4-E2B-it", metavar="MODEL")
    parser.add_argument("--sound", action="store_true", help="also ask about a sound, which needs E2B or E4B")
    args = parser.parse_args()
    llm = LLM(args.model, max_model_len=4096)
    params = llm.get_default_sampling_params()
    params.max_tokens = 128
    picture, sound = {"type": "image", "image": traffic_light()}, {"type": "audio", "audio": beeps()}
    questions = [(picture, "What is this?"), (picture, "May I cross?")]
    if args.sound:
        questions.append((sound, "What do you hear?"))
    for item, question in questions:
        (output,) = llm.chat([{"role": "user", "content": [item, question]}], params)
        print(f"{question} ({output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens were cached)")
        print(output.outputs[0].text.strip(), *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
